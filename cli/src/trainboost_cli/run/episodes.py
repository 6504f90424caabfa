"""Lets a model call tools until it answers. The tokens and messages are those of GRPO's loop, which needs a trainer."""

import inspect
import json
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from trl.chat_template_utils import get_chat_template_end_of_turn_token_id, parse_response

from trainboost_cli.job.template_kwargs import TEMPLATE_KWARGS
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_cli.methods.toolbox import Toolbox, add_parser
from trainboost_cli.run.answers import as_conversation, decode, encode_prompt, in_order
from trainboost_kit.compat.tool_loop import tool_result_ids
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import Message
from trainboost_kit.data.row_keys import text_of
from trainboost_kit.models.engine import GREEDY, Sampling, engine_of
from trainboost_kit.models.files import context_length
from trainboost_kit.models.generation import stop_tokens
from trainboost_kit.models.training_record import PromptForm

Key = TypeVar("Key")


class Agent:
    """A model's chat template, with any tools. It needs no weights, and raises if the template can't serve them."""

    def __init__(self, processor: Any, config: Any, toolbox: Toolbox | None, max_turns: int | None = None) -> None:
        self.processor, self.toolbox, self.max_turns = processor, toolbox, math.inf if max_turns is None else max_turns
        self.context = context_length(config.get_text_config()) or math.inf
        self.schemas, self.ends = (toolbox and toolbox.schemas) or None, stop_tokens(tokenizer_of(processor))
        self.results_template = toolbox.prepare(processor) if toolbox else None
        self.can_parse = add_parser(processor)
        with suppress(Exception):  # there is no template, or it refuses the sample conversation
            self.ends += {get_chat_template_end_of_turn_token_id(processor, self.results_template)} - {None}

    def begin(self, example: Example, limit: int, columns: Example, system: str | None = None) -> "Episode":
        """With a new environment, which is reset on the row's `columns`, and may add to the prompt."""
        assert self.toolbox
        environment, prompt = self.toolbox.start(columns | {"prompt": as_conversation(example["prompt"], system)})
        return Episode(self, example | {"prompt": prompt}, limit, environment)

    def engine_for(self, model: Model) -> Any:
        """Its answers keep their end token, on which a tool's result follows."""
        self.ends = [*{*self.ends, *stop_tokens(causal_lm(model).generation_config)}]
        (engine := engine_of(model)).keeps_ends = True
        return engine

    def play(
        self, model: Model, episodes: Iterable[tuple[Key, "Episode"]], batch_size: int, sampling: Sampling = GREEDY
    ) -> Iterator[tuple[Key, "Episode"]]:
        """Takes the episodes as it needs them, and yields them as they finish. All must have the same limit."""
        engine, episodes, running = self.engine_for(model), iter(episodes), dict[int, tuple[Key, Episode]]()
        ready = deque[tuple[Key, Episode]]()

        def prompts() -> Iterator[list[int]]:
            for index in count():  # a next turn goes first, while the engine still has its context
                if not (found := ready.popleft() if ready else next(episodes, None)):
                    return
                running[index] = found
                yield found[1].context

        def should_stop(index: int, tokens: list[int]) -> bool:
            return tokens[-1] in self.ends or len(tokens) >= running[index][1].room

        while first := ready.popleft() if ready else next(episodes, None):
            ready.appendleft(first)
            for index, tokens, _ in engine.generate(prompts(), first[1].limit, batch_size, sampling, should_stop):
                key, episode = running.pop(index)
                if episode.add_turn(tokens):
                    ready.append((key, episode))
                else:
                    yield key, episode

    def answers(
        self, model: Model, episodes: Iterable["Episode"], batch_size: int = 1, sampling: Sampling = GREEDY
    ) -> Iterator[str]:
        """The final ones, in order."""
        return in_order((at, each.answer) for at, each in self.play(model, enumerate(episodes), batch_size, sampling))


class Episode:
    """All that follows a prompt. `limit` counts the model's tokens and the tools'."""

    def __init__(self, agent: Agent, example: Example, limit: int, environment: Any, form: PromptForm = "chat") -> None:
        self._agent, self._form, self.limit, self.environment, self._turns = agent, form, limit, environment, 0
        self.example: Example = example | {"tools": agent.schemas}
        self._prompt = encode_prompt(agent.processor, self.example, form)
        self.messages: list[Message] = []
        self.tokens: list[int] = []
        self.is_cut = self.is_out_of_turns = False
        """Whether it ended at the limit on tokens, or at that on turns."""

    @property
    def context(self) -> list[int]:
        return self._prompt + self.tokens

    @property
    def room(self) -> int:
        return int(min(self.limit, self._agent.context - len(self._prompt))) - len(self.tokens)

    @property
    def answer(self) -> str:
        """The model's last message. Empty if the episode ended on a call or a result."""
        last = self.messages[-1]
        return "" if last["role"] == "tool" or last.get("tool_calls") else text_of([last])

    def add_turn(self, tokens: list[int], may_call: bool = True) -> bool:
        """Runs the tools that these tokens call. Returns whether the model gets another turn."""
        agent, toolbox, tokenizer = self._agent, self._agent.toolbox, tokenizer_of(self._agent.processor)
        if self._form == "chat" and agent.can_parse:
            self.messages.append(parse_response(tokenizer, tokens, self.context, agent.schemas))  # as a server would
        else:
            self.messages.append({"role": "assistant", "content": decode(tokenizer, tokens)})
        self.tokens, calls = self.tokens + tokens, agent.schemas and self.messages[-1].get("tool_calls")
        self.is_out_of_turns = bool(calls) and self._turns >= agent.max_turns
        self.is_cut = not self.is_out_of_turns and (bool(calls) or not tokens or tokens[-1] not in agent.ends)
        if not (toolbox and calls and may_call) or self.is_out_of_turns:
            return False
        tools = toolbox.tools_of(self.environment)  # TRL gives the results of coroutines last
        calls = sorted(calls, key=lambda call: inspect.iscoroutinefunction(tools.get(call["function"]["name"])))
        results = [toolbox.answer(call, self.environment) for call in calls]
        more = tool_result_ids(
            agent.processor, results, agent.results_template, self.example[TEMPLATE_KWARGS], agent.ends
        )
        if len(more) > self.room or len(self.context) + len(more) >= agent.context:
            return False
        self.messages, self.tokens, self._turns = self.messages + results, self.tokens + more, self._turns + 1
        return self.room > 0


def describe_calls(messages: list[Message]) -> list[str]:
    """A text for each call, and for each result."""
    texts = []
    for message in messages:
        for call in (each["function"] for each in message.get("tool_calls") or ()):
            texts.append(f"call of {call['name']}: {json.dumps(call['arguments'], ensure_ascii=False)}")
        if message["role"] == "tool":
            texts.append(f"{message['name']} returned: {text_of([message])}")
    return texts
