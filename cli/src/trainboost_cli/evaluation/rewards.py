"""Scores a written answer with what `grpo` takes: a reward function, or a reward model."""

import asyncio
import inspect
import math
from collections.abc import Sequence
from copy import copy, deepcopy
from functools import cache, partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from trainboost import ConfigurationError
from trainboost_cli.evaluation.metrics import ENVIRONMENT_REWARD, is_function
from trainboost_cli.evaluation.rows import Row, Rows
from trainboost_cli.methods import reward_functions
from trainboost_cli.methods.reward_tokens import RewardTokenizer
from trainboost_cli.methods.toolbox import Toolbox
from trainboost_kit.contracts.head import Model
from trainboost_kit.data.fields import Example, canonical
from trainboost_kit.data.row_keys import text_of
from trainboost_kit.models.generation import require_finite

_RESERVED = ("prompt", "prompts", "completions", "completion_ids", "")


class RewardFunctions:
    def __init__(self, metrics: Sequence[str], rows: Rows, toolbox: Toolbox | None) -> None:
        self._functions = {name: reward_functions.load(name, "--metric") for name in metrics if is_function(name)}
        self._functions |= {ENVIRONMENT_REWARD: self._environment_reward} if ENVIRONMENT_REWARD in metrics else {}
        self._names, self._toolbox = rows.names, toolbox

    def try_out(self, row: Row, example: Example, tokenizer: Any, environment: Any = None) -> None:
        played = {"environment": environment, "schemas": self._toolbox.schemas} if self._toolbox else {}
        for name, function in self._functions.items():
            if name == ENVIRONMENT_REWARD:  # it may need a finished episode
                continue
            function = reward_functions.with_reasoning(function, tokenizer, example.get("chat_template_kwargs"))
            reward_functions.try_out(name, function, self._given(row, example), tokenizer, **played)

    def __call__(
        self, row: Row, example: Example, tokenizer: Any, completion: Any, ids: list[int], environment: Any = None
    ) -> Example:
        results, environments = {}, {} if environment is None else {"environments": [environment]}
        for name, function in self._functions.items():
            function = reward_functions.with_reasoning(function, tokenizer, example.get("chat_template_kwargs"))
            try:
                given = reward_functions.arguments_for(self._given(row, example), "", ids)
                scores = function(**given | {"completions": [deepcopy(completion)]} | environments)
                scores = list(asyncio.run(scores) if inspect.iscoroutine(scores) else scores)
            except (Exception, SystemExit) as error:  # the user's program may raise anything
                cause = reward_functions.describe_error(error)
                raise ConfigurationError(f"The reward function {name} fails on {row.place}: {cause}") from error
            if problem := reward_functions.problem_with(name, scores, 1):
                raise ConfigurationError(f"On {row.place}: {problem}")
            results[name] = None if scores[0] is None or math.isnan(scores[0]) else float(scores[0])
        return results

    def columns(self, row: Row) -> Example:
        """As in `grpo`, a column has its own name and a plain one, and is None where a row lacks it."""
        columns = {each: row.columns.get(name) for name in self._names for each in (canonical(name), name)}
        return {name: value for name, value in columns.items() if canonical(name) not in _RESERVED}

    def _given(self, row: Row, example: Example) -> Example:
        return {"reference": row.reference, **self.columns(row), "prompt": example["prompt"]}

    def _environment_reward(self, environments: list[Any], **unused: Any) -> list[Any]:
        assert self._toolbox
        score = environments[0].get_reward()
        return [self._toolbox.loop.run_until_complete(score) if inspect.iscoroutine(score) else score]


class RewardModel:
    def __init__(self, model: Model, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._encoder = cache(partial(RewardTokenizer, copy(tokenizer), model))  # which changes its tokenizer

    def __call__(self, example: Example, answer: Any) -> float:
        prompt = example.get("prompt", "")
        if is_plain := isinstance(prompt, str) or not self._tokenizer.chat_template:
            text = (prompt if isinstance(prompt, str) else f"{text_of(prompt)}\n") + text_of(answer)
        else:
            options = {"tools": example.get("tools"), **example["chat_template_kwargs"]}
            text = self._tokenizer.apply_chat_template(prompt + answer, tokenize=False, **options)
        return head_scores(self._model, {"input_ids": self._encoder(is_plain)([text])["input_ids"]}).item()


@torch.no_grad()
def head_scores(model: Model, found: Example) -> torch.Tensor:
    """A classifier's or a reward model's scores for rows of tokens, which this pads on the right."""
    pad = model.config.get_text_config().pad_token_id or 0
    found = {"attention_mask": [[1] * len(each) for each in found["input_ids"]], **found}
    inputs = {
        name: pad_sequence([*map(torch.tensor, rows)], True, pad * (name == "input_ids")).to(model.device)
        for name, rows in found.items()
    }
    return require_finite(model.eval()(**inputs).logits).float().cpu()
