"""Reads ahead in an evaluation's loader, so that small batches run together."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trainboost_kit.compat.trainer import wrap_method
from trainboost_kit.compat.trl_methods import Tallies
from trainboost_kit.contracts.trainers import generates
from trainboost_kit.host.memory import is_out_of_memory
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.watchers import is_user_code
from trainboost_padding_free.merging.cap import PassCap
from trainboost_padding_free.merging.passes import Pass
from trainboost_padding_free.merging.refusals import evaluation_refusal
from trainboost_padding_free.merging.schedule import Microbatch, Scheduler

_IS_LAST = "end_of_dataloader"  # accelerate's flag, by which metrics drop the rows that filled up the last batch


class _Held(NamedTuple):
    batch: Any
    microbatch: Microbatch
    is_last: bool


class MergedEvaluations:
    def __init__(self, trainer: Any, scheduler: Scheduler, cap: PassCap) -> None:
        self._trainer, self._scheduler, self._cap = trainer, scheduler, cap
        self._current: Pass | None = None
        """The pass of the batch that the loader has just given."""
        self._has_failed = False
        # An online trainer generates each batch as it comes to it, and the user's own loop must get the real loader.
        if not generates(trainer.args) and not is_user_code(trainer.evaluation_loop):
            wrap_method(trainer, "evaluation_loop", self._evaluation_loop)
            wrap_method(trainer, "prediction_step", self._prediction_step)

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
        with replacing(self, "_current", None), replacing(self, "_has_failed", False):
            return stock(dataloader, description, prediction_loss_only, *args, **kwargs)

    def _prediction_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
        held: list[_Held] = []
        for batch in loader:
            is_last = getattr(loader, _IS_LAST, False)
            # On several ranks, a host may swap the last batch of one of them, and that rank's pass would then differ.
            if is_last and trainer.args.world_size > 1:
                microbatch = Microbatch()
            else:
                (microbatch,) = self._scheduler.read([batch], refusal, reads_padding)
            held.append(_Held(batch, microbatch, is_last))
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
            self._current = merged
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
