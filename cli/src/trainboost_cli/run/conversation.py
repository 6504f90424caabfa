"""A conversation with a loaded model. Its engine keeps the cache, so a turn computes only what is new."""

import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from trainboost_cli.failures import handling
from trainboost_cli.run.answers import as_conversation, stream_text
from trainboost_cli.run.episodes import Agent, Episode, describe_calls
from trainboost_cli.run.prompting import choose_sampling
from trainboost_cli.terminal import note, printable, show
from trainboost_kit.data.messages import Message
from trainboost_kit.models.training_record import PromptForm


class Conversation:
    def __init__(self, model: Any, agent: Agent, form: PromptForm, flags: Namespace) -> None:
        self.messages: list[Message] = []
        self._agent, self._form, self._flags, self._environment = agent, form, flags, None
        self._engine, self._sampling = agent.engine_for(model), choose_sampling(model, flags)
        self._is_stopped = False
        self._streams = sys.stdout.isatty() or not agent.toolbox  # a pipe gets only the final answer

    def answer(self, line: str) -> bool:
        """Print the answer as it comes, and keep it. Returns False if the context has no room for one."""
        episode, context = self._begin(line), self._agent.context
        if episode.room < 1:
            cure = "Type /clear to start afresh." if self.messages else "Write a shorter message."
            note(f"That makes {len(episode.context):,} tokens, and the model's context holds {context:,}. {cure}")
            return False
        self._is_stopped, goes_on = False, True
        with handling([signal.SIGINT], self._stop):
            while goes_on and not self._is_stopped:
                tokens, start = list[int](), len(episode.messages)
                for text in stream_text(self._agent.processor, self._turn(episode, tokens), []):
                    show(text if self._streams else "", end="")
                goes_on = episode.add_turn(tokens, may_call=not self._is_stopped)
                if calls := describe_calls(episode.messages[start:]):  # indented, so that no result can fake a line
                    note("\n" * self._streams + "\n".join(printable(each).replace("\n", "\n    ") for each in calls))
        show("\n" * sys.stdin.isatty() if self._streams else episode.answer)
        if (episode.is_cut or episode.is_out_of_turns) and not self._is_stopped:
            note(self._why_cut(episode))
        if self._form != "plain" and episode.tokens:
            self.messages, self._environment = episode.example["prompt"] + episode.messages, episode.environment
        return True

    def _begin(self, line: str) -> Episode:
        """An environment lasts for a conversation."""
        agent, flags = self._agent, self._flags
        messages = as_conversation([*self.messages, {"role": "user", "content": line}], flags.system)
        example = {"prompt": messages, "chat_template_kwargs": flags.chat_template_kwargs}
        if agent.toolbox and not self.messages:
            return agent.begin(example, flags.max_new_tokens, {})
        return Episode(agent, example, flags.max_new_tokens, self._environment, self._form)

    def _turn(self, episode: Episode, tokens: list[int]) -> Iterator[int]:
        """`tokens` also gets the one that ends it."""
        with closing(self._engine.stream(episode.context, episode.room, self._sampling)) as new:
            for token in new:
                if self._is_stopped:
                    return
                tokens.append(token)
                if token in self._agent.ends:
                    return
                yield token

    def _why_cut(self, episode: Episode) -> str:
        if episode.is_out_of_turns:
            return f"The answer was cut at --max_tool_calling_iterations {self._agent.max_turns}."
        if len(episode.context) - len(episode.tokens) + episode.limit < self._agent.context:
            return f"The answer was cut at --max_new_tokens {episode.limit}."
        return (
            f"The answer ends here, since the model's context of {self._agent.context:,} tokens is full. Type /clear."
        )

    def _stop(self, *unused: Any) -> None:
        """The token in the making is finished first, so that the cache stays whole. A second Ctrl-C doesn't wait."""
        if self._is_stopped:
            raise KeyboardInterrupt
        self._is_stopped = True
