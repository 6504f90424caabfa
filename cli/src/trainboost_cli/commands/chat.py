"""`trainboost chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from trainboost import ConfigurationError
from trainboost_cli.run.opening import load_saved, open_saved
from trainboost_cli.run.prompting import open_agent, prompting_parser, read_flags, standard_input
from trainboost_cli.terminal import note
from trainboost_kit.host.commands import importing

_HELP = "/clear starts afresh, Ctrl-C stops an answer, and Ctrl-D or /exit ends the chat."


def run(argv: list[str]) -> int:
    parser = prompting_parser("chat", f"Talk to a model or an adapter, a line at a time. {_HELP}", max_new_tokens=1024)
    flags = read_flags(parser, argv)
    with importing():
        from trainboost_cli.run.conversation import Conversation

    saved = open_saved(flags.model, flags.trust_remote_code, flags.base, flags.as_is)
    if saved.is_classifier:
        raise ConfigurationError(f"{flags.model} scores texts, and writes none. Try `trainboost evaluate`.")
    agent, form = open_agent(saved, flags, [{"prompt": "Hi", "chat_template_kwargs": flags.chat_template_kwargs}])
    chat, status = Conversation(load_saved(saved, flags.dtype, flags.memory_budget)[0], agent, form, flags), 0
    if form == "plain":
        note("This model takes plain text, so each line is continued on its own, with no conversation.")
    for line in _lines():
        if line.strip() == "/exit":
            break
        if line.strip() == "/clear":
            chat.messages.clear()
            note("A new conversation begins.")
        elif line.strip() and not chat.answer(line) and not sys.stdin.isatty():
            status = 2  # a script must learn that a line got no answer
    return status


def _lines() -> Iterator[str]:
    if not standard_input().isatty():
        yield from (line.removeprefix("\ufeff").rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` its history and arrow keys
    note(_HELP)
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            note("\nCtrl-D or /exit ends the chat.")
        except EOFError:
            note("")
            return
