"""A conversation with a loaded model. Its engine keeps the cache, so a turn computes only what is new."""

import signal
import sys
from argparse import Namespace
from contextlib import closing
from itertools import takewhile
from typing import Any

from trainboost_cli.failures import handling
from trainboost_cli.run.answers import decode, encode_prompt, stream_text
from trainboost_cli.run.prompting import choose_sampling
from trainboost_cli.terminal import note, show
from trainboost_kit.models.engine import engine_of
from trainboost_kit.models.files import context_length
from trainboost_kit.models.training_record import PromptForm


class Conversation:
    def __init__(self, model: Any, tokenizer: Any, form: PromptForm, flags: Namespace) -> None:
        self.messages: list[dict[str, str]] = []
        self._tokenizer, self._form, self._flags = tokenizer, form, flags
        self._engine, self._sampling = engine_of(model), choose_sampling(model, flags)
        self._context = context_length(model.config.get_text_config()) or sys.maxsize
        self._is_stopped = False

    def answer(self, line: str) -> bool:
        """Print the answer as it comes, and keep it. Returns False if the context has no room for one."""
        flags, messages, tokens = self._flags, [*self.messages, {"role": "user", "content": line}], list[int]()
        example = {"prompt": messages, "chat_template_kwargs": flags.chat_template_kwargs}
        prompt = encode_prompt(self._tokenizer, example, self._form, flags.system)
        cure = "Type /clear to start afresh." if self.messages else "Write a shorter message."
        if (room := self._context - len(prompt)) < 1:
            note(f"That makes {len(prompt):,} tokens, and the model's context holds {self._context:,}. {cure}")
            return False
        self._is_stopped, limit = False, min(room, flags.max_new_tokens)
        with handling([signal.SIGINT], self._stop), closing(self._engine.stream(prompt, limit, self._sampling)) as new:
            for text in stream_text(self._tokenizer, takewhile(lambda _: not self._is_stopped, new), tokens):
                show(text, end="")
        show("\n" * sys.stdin.isatty())
        if len(tokens) == room:
            note(f"The answer ends here, since the model's context of {self._context:,} tokens is full. Type /clear.")
        elif len(tokens) == limit:
            note(f"The answer was cut at --max_new_tokens {limit}.")
        if self._form != "plain" and (tokens or not self._is_stopped):
            self.messages = [*messages, {"role": "assistant", "content": decode(self._tokenizer, tokens)}]
        return True

    def _stop(self, *unused: Any) -> None:
        """The token in the making is finished first, so that the cache stays whole. A second Ctrl-C doesn't wait."""
        if self._is_stopped:
            raise KeyboardInterrupt
        self._is_stopped = True
