"""Reads ahead in an evaluation's loader, so that small batches run together."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from trainboost_kit.compat.trainer import wrap_method
from trainboost_kit.compat.trl_methods import PREPARE_INPUTS, Tallies
from trainboost_kit.contracts.trainers import generates
from trainboost_kit.host.memory import is_out_of_memory
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.watchers import is_user_code
from trainboost_padding_free.merging.cap import PassCap, most_on_any_rank
from trainboost_padding_free.merging.passes import Pass
from trainboost_padding_free.merging.refusals import evaluation_refusal
from trainboost_padding_free.merging.schedule import OTHER_RANK, Microbatch, Scheduler

_IS_LAST = "end_of_dataloader"  # accelerate's flag, by which metrics drop the rows that filled up the last batch


class _Held(NamedTuple):
    batch: Any
    microbatch: Microbatch
    is_last: bool
    generated: Any
    """An online trainer's completions for the batch, if they were made ahead."""


class MergedEvaluations:
    def __init__(self, trainer: Any, scheduler: Scheduler, cap: PassCap) -> None:
        self._trainer, self._scheduler, self._cap = trainer, scheduler, cap
        self._current: Pass | None = None
        """The pass of the batch that the loader has just given."""
        self._generated: Any = None
        self._has_failed = False
        has_own_loop = is_user_code(trainer.evaluation_loop)
        wrap_method(trainer, "evaluation_loop", self._users_loop if has_own_loop else self._evaluation_loop)
        wrap_method(trainer, "prediction_step", self._prediction_step)

    def _users_loop(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """It must get the real loader."""
        self._scheduler.record.count("the trainer has an evaluation_loop of your own")
        return stock(*args, **kwargs)

    def _evaluation_loop(
        self,
        stock: Callable[..., Any],
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_loss_only = self._trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        if cap := self._cap.evaluation():
            dataloader = _Loader(dataloader, self._batches(dataloader, cap, not is_loss_only))
        else:
            self._scheduler.record.count(self._cap.evaluation_reason)
        with (
            replacing(self, "_current", None),
            replacing(self, "_generated", None),
            replacing(self, "_has_failed", False),
        ):
            return stock(dataloader, description, prediction_loss_only, *args, **kwargs)

    def _prediction_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        generated, self._generated = self._generated, None
        with replacing(self._trainer, PREPARE_INPUTS, lambda inputs: generated) if generated else nullcontext():
            return self._predict(stock, *args, **kwargs)

    def _predict(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        current, self._current = self._current, None
        if current is not None and not self._has_failed:
            tallies = Tallies(self._trainer, "eval")
            try:
                with current.next_microbatch():
                    return stock(*args, **kwargs)
            except Exception as error:
                if self._trainer.args.world_size > 1 or not is_out_of_memory(error):
                    raise
            self._scheduler.record.count("a merged pass ran out of memory, so the rest of its evaluation ran unmerged")
            self._has_failed = True
            current.finish()
            tallies.restore()
        return stock(*args, **kwargs)

    def _batches(self, loader: Any, cap: int, reads_padding: bool) -> Iterator[Any]:
        trainer = self._trainer
        trainer.callback_handler.eval_dataloader = loader
        # The loop calls the trainer's wrapper only the first time that it makes one, so a compiled model is left alone.
        is_compiled = trainer.args.torch_compile
        refusal = "the model is compiled" if is_compiled else evaluation_refusal(trainer, self._scheduler.find_models())
        # Generating takes every rank, so all must do it at the same point.
        if generates(trainer.args) and most_on_any_rank(trainer, [int(refusal is not None)]) == [1]:
            refusal = refusal or OTHER_RANK
        held: list[_Held] = []
        for batch in loader:
            is_last, generated = getattr(loader, _IS_LAST, False), None
            # On several ranks, a host may swap the last batch of one of them, and that rank's pass would then differ.
            if is_last and trainer.args.world_size > 1:
                microbatch = Microbatch()
            else:
                if generates(trainer.args) and not refusal:
                    generated = getattr(trainer, PREPARE_INPUTS)(batch)
                (microbatch,) = self._scheduler.read([generated or batch], refusal, reads_padding)
            held.append(_Held(batch, microbatch, is_last, generated))
            if sum(each.microbatch.tokens for each in held) > cap and len(held) > 1:
                yield from self._release(loader, held[:-1], cap)
                held = held[-1:]
            if is_last or microbatch.tokens > cap:  # asked for more, accelerate's loader would forget that it had ended
                yield from self._release(loader, held, cap)
                held = []
        yield from self._release(loader, held, cap)

    def _release(self, loader: Any, held: list[_Held], cap: int) -> Iterator[Any]:
        passes = self._scheduler.passes([each.microbatch for each in held], cap) if held else []
        for each, merged in zip(held, passes, strict=True):
            self._current, self._generated = merged, each.generated
            if hasattr(loader, _IS_LAST):
                setattr(loader, _IS_LAST, each.is_last)
            yield each.batch


class _Loader:
    """Stands for `loader`, and gives these `batches`."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
