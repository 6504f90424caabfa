"""Checks a run's rewards: it reports a function that fails, and notices when all completions score the same."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import Trainer
from trl.trainer.utils import is_async_callable

from trainboost import TrainboostError
from trainboost_cli.methods.reward_functions import describe_error, problem_with
from trainboost_kit.compat import trainer as internals


class RewardError(TrainboostError):
    """A reward function has failed, on some rank. Every rank raises it, so that they can save together."""


class RewardWatch:
    def __init__(self, trainer: Trainer) -> None:
        self.has_scored = False
        self._trainer, self._failures = trainer, list[str]()
        self._cause: Exception | None = None
        self._have_differed, self._last = False, ""
        functions = zip(trainer.reward_func_names, trainer.reward_funcs, strict=False)
        trainer.reward_funcs = [
            each if isinstance(each, nn.Module) else self._guarded(name, each) for name, each in functions
        ]
        internals.rebind(trainer, "rewards", partial(self._calculate, internals.method(trainer, "rewards")))

    def problem(self) -> str | None:
        """Why the rewards so far can teach nothing, if that is so."""
        names, args = ", ".join(self._trainer.reward_func_names), self._trainer.args
        if not self.has_scored:
            return f"Every reward from {names} was None or NaN. Check that they read the right columns."
        if self._have_differed or vars(args).get("entropy_coef"):
            return None
        return (
            f"A prompt's completions always got the same reward (last: {self._last}), so none was better than another. "
            "Check the rewards, give partial credit, or raise --max_completion_length or --temperature."
        )

    def _guarded(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function that fails gives zeros, since the other ranks are about to wait for its rewards."""

        def call(**arguments: Any) -> Any:
            with self._noting(name):
                return self._checked(name, function(**arguments), len(arguments["prompts"]))
            return [0.0] * len(arguments["prompts"])

        async def call_async(**arguments: Any) -> Any:
            with self._noting(name):
                return self._checked(name, await function(**arguments), len(arguments["prompts"]))
            return [0.0] * len(arguments["prompts"])

        return call_async if is_async_callable(function) else call

    @contextmanager
    def _noting(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._failures.append(f"The reward function {name} failed: {describe_error(error)}")
            self._cause = error if isinstance(error, Exception) else None

    def _checked(self, name: str, scores: Any, count: int) -> Any:
        scores = list(scores) if isinstance(scores, Iterator) else scores
        if problem := problem_with(name, scores, count):
            self._failures.append(problem)
        return [0.0] * count if problem else scores

    def _calculate(self, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Returns a column for each reward, with the completions of all ranks."""
        trainer, rewards = self._trainer, stock(*args, **kwargs)
        if failures := gather_object(self._failures):
            step = trainer.state.global_step
            when = f"In step {step + 1}" if trainer.model.training else f"In the evaluation after step {step}"
            raise RewardError(f"{when}, t{failures[0][1:]}") from self._cause
        if trainer.model.training and not self._have_differed:
            groups = rewards.view(-1, trainer.args.num_generations, rewards.shape[1])
            totals = (
                (groups * trainer.reward_weights.to(groups)).nansum(-1).where(~groups.isnan().all(-1), float("nan"))
            )
            self.has_scored |= not bool(totals.isnan().all())
            self._have_differed = bool((totals[:, :, None] > totals[:, None, :]).any())
            self._last = ", ".join(map("{} {:g}".format, trainer.reward_func_names, rewards[-1].tolist()))
        return rewards
