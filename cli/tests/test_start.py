"""A command refuses bad flags before it imports torch, and speaks before it does."""

import subprocess
import sys

import pytest

from trainboost_cli.job import flags as own_flags
from trainboost_cli.job import trainer_flags as reading
from trainboost_cli.job.arguments import trl_parser
from trainboost_cli.methods import SUMMARIES

WITHOUT_TORCH = """
import os, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] in ("torch", "peft") and os._exit(3))
from trainboost_cli.main import main
sys.exit(main())
"""


@pytest.mark.parametrize("method", SUMMARIES)
def test_the_flags_in_the_source_are_the_parsers(method):
    names = {action.dest for action in trl_parser(method)._actions}
    assert {name for name in reading.trainer_flags(method) if not name.startswith("_")} == names


@pytest.mark.parametrize("method", SUMMARIES)
def test_no_spelling_that_the_parser_takes_is_refused_early(method):
    spellings = [flag for action in trl_parser(method)._actions for flag in action.option_strings]
    parser = own_flags.job_parser(method, "", method)
    own_flags._refuse_unknown(parser, spellings, method)
    with pytest.raises(ValueError, match=r"^Unknown among the flags: --sed\. Did you mean --seed\?$"):
        own_flags._refuse_unknown(parser, [*spellings, "--sed"], method)


def test_nothing_is_refused_early_if_a_class_has_moved(monkeypatch):
    monkeypatch.setitem(reading._SOURCES, "transformers", ("elsewhere",))
    assert reading.trainer_flags.__wrapped__("sft") is None


@pytest.mark.parametrize(
    ("flags", "first_words"),
    [
        ("dpo --model a/b --data c/d --lerning_rate 1", "trainboost dpo: error: Unknown among the flags: --lerning"),
        ("sft --model a/b --data c/d --learning-rate=1 --no_remove_unused_columns", "Importing torch"),
        ("export --model a/b --output tuned.gguf", "Importing torch"),
    ],
)
def test_the_first_words_need_no_torch(tmp_path, flags, first_words):
    command = [sys.executable, "-c", WITHOUT_TORCH, *flags.split()]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60).stderr.startswith(
        first_words
    )


@pytest.mark.slow
def test_bitsandbytes_is_imported_without_inductor_and_still_compiles():
    script = """
import sys, torch
from trainboost_kit.compat.bitsandbytes import import_ahead_of_peft
compiled = []
stock = torch.compile = lambda function, **options: compiled.append(function.__name__) or function
import_ahead_of_peft()
assert "bitsandbytes" in sys.modules and torch.compile is stock and not compiled
from bitsandbytes.backends.default.ops import _dequantize_4bit_compute as function
try:
    function()
except TypeError:
    assert compiled == [function.__name__]
else:
    raise AssertionError
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
