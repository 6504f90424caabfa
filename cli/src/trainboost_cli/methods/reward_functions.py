"""Finds a reward function by its name, and tries it before any weights load."""

import ast
import hashlib
import inspect
import math
import re
import sys
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import wraps
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from transformers import PreTrainedTokenizerBase, TrainerState
from trl import rewards
from trl.trainer.utils import is_async_callable

from trainboost import ConfigurationError
from trainboost.errors import suggest
from trainboost_kit.data.fields import Example

BUILT_IN: dict[str, Callable[[], Callable[..., Any]]] = {
    "accuracy_reward": lambda: rewards.accuracy_reward,
    "reasoning_accuracy_reward": lambda: rewards.reasoning_accuracy_reward,
    "think_format_reward": lambda: rewards.think_format_reward,
    "get_soft_overlong_punishment": lambda: rewards.get_soft_overlong_punishment(1280, 256),
}
"""The names that TRL's commands know, with their settings."""

_TOOL_FLAGS = ("--tools", "--environment")
_TRIAL_TEXT = "The answer is 4."
_TRIAL_VALUES = {"string": "4", "boolean": True, "array": [4], "object": {}}
_LOADED: dict[str, ModuleType] = {}  # the files that were run, by the names that neighbours import them by
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def load(name: str, flag: str = "--reward_funcs", kind: str = "function") -> Callable[..., Any]:
    """One of `BUILT_IN`, `file.py:function`, or a dotted path to import."""
    known = () if flag in _TOOL_FLAGS else list(BUILT_IN)
    if name in known:
        return BUILT_IN[name]()
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not source or name.endswith(".py"):
        cure = f"Write {name}:{kind}." if source else f"Or write file.py:{kind}."
        near = f" {suggest(name, known)}" if known and not source else ""
        raise ConfigurationError(f"{flag} '{name}' names no {kind}. {cure}{near}")
    function: Any = (module := load_module(source, flag, name))
    for part in attribute.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        found = [key for key, value in vars(module).items() if getattr(inspect, f"is{kind}")(value)]
        raise ConfigurationError(f"{source} has no {kind} '{attribute}'. {suggest(attribute, found)}")
    return function


def load_module(source: str, flag: str, name: str | None = None) -> ModuleType:
    if source.endswith(".py") and not Path(source).is_file():
        raise ConfigurationError(f"The file {source}, which {flag} names, doesn't exist. Check the path.")
    try:
        return _run_file(Path(source).resolve()) if source.endswith(".py") else _import(source)
    except (Exception, SystemExit) as error:  # the user's program may raise anything
        what = flag if flag in _TOOL_FLAGS else "the reward function"
        raise ConfigurationError(f"Can't load {what} {name or source}: {describe_error(error)}") from error


def arguments_for(row: Example, text: str, ids: list[int], count: int = 1, steps: int = 1) -> dict[str, Any]:
    """What a trainer gives a reward function, for `count` copies of one completion."""
    given = {
        **{"prompts" if key == "prompt" else key: value for key, value in row.items()},
        "completions": text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}],
        "completion_ids": ids,
    }
    arguments: dict[str, Any] = {key: [deepcopy(value) for _ in range(count)] for key, value in given.items()}
    arguments["trainer_state"] = TrainerState(max_steps=max(1, steps))
    return arguments | dict.fromkeys(("log_extra", "log_metric"), lambda *unused, **named: None)


def try_out(
    name: str,
    function: Callable[..., Any],
    row: Example,
    tokenizer: PreTrainedTokenizerBase,
    count: int = 1,
    steps: int = 1,
    environment: Any = None,
    schemas: Sequence[Example] = (),
) -> None:
    """Call it as the trainer will, on one group of made-up completions. A coroutine's signature is only read.

    With the `schemas` of tools, the last completion has a call and a result, though no tool runs.
    """
    is_text, ids = isinstance(row["prompt"], str), tokenizer(_TRIAL_TEXT, add_special_tokens=False)["input_ids"]
    arguments = arguments_for(row, _TRIAL_TEXT, ids, count, steps)
    arguments |= {} if environment is None else {"environments": [environment] * count}
    if schemas:
        arguments["completions"][-1][:0] = _trial_call(schemas[0]["function"])
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        cure = "Add **kwargs to it" if "unexpected" in str(error) else "Add that column to the data, or rename one"
        raise ConfigurationError(
            f"The reward function {name} can't be called: {error}. It is given {', '.join(arguments)}. {cure}."
        ) from None
    if is_async_callable(function):
        return
    try:
        scores = function(**arguments)
    except Exception as error:
        form = "text, as the prompts are" if is_text else "a list of messages, with its text in [0]['content']"
        if schemas:
            form = "a list of messages: any calls and their results, and then the answer, in [-1]['content']"
        hint = "" if isinstance(error, ImportError) else f"\nEach completion is {form}."
        raise ConfigurationError(
            f"The reward function {name} fails on the first row, with the completion {_TRIAL_TEXT!r}: "
            f"{describe_error(error)}{hint}"
        ) from error
    if problem := problem_with(name, scores, count):
        raise ConfigurationError(problem)


def _trial_call(tool: Example) -> list[Example]:
    given = {key: _TRIAL_VALUES.get(str(each.get("type")), 4) for key, each in tool["parameters"]["properties"].items()}
    call = {"type": "function", "function": {"name": tool["name"], "arguments": given}}
    result = {"role": "tool", "name": tool["name"], "content": "4"}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, result]


def problem_with(name: str, scores: Any, count: int) -> str | None:
    """An infinite reward would make its whole group's advantages zero."""
    with suppress(TypeError, ValueError):
        numbers = [0.0 if each is None else float(each) for each in scores if not isinstance(each, str)]
        if len(numbers) == count and not any(map(math.isinf, numbers)):
            return None
    return (
        f"The reward function {name} returns {repr(scores)[:80]} for {count} completions. "
        "It must return a list with a finite number, or None, for each."
    )


def with_reasoning(
    function: Callable[..., Any], tokenizer: PreTrainedTokenizerBase, template_kwargs: Example | None
) -> Callable[..., Any]:
    """For TRL's rewards that look for <think> tags. The template may write the first, and decoding may remove both."""
    if function not in (rewards.think_format_reward, rewards.reasoning_accuracy_reward):
        return function
    options = {"tokenize": False, "add_generation_prompt": True, **(template_kwargs or {})}

    def whole(prompt: Any, ids: list[int]) -> list[Example]:
        text = prompt if isinstance(prompt, str) else tokenizer.apply_chat_template(prompt, **options)
        opening = re.search(r"<think>\s*$", text)
        answer = tokenizer.decode(ids).removesuffix(tokenizer.eos_token or "")
        return [{"role": "assistant", "content": (opening[0] if opening else "") + answer}]

    @wraps(function)
    def reward(**given: Any) -> Any:
        return function(**given | {"completions": [*map(whole, given["prompts"], given["completion_ids"])]})

    return reward


def digest(function: Callable[..., Any]) -> str:
    """Of its source, where Python has that."""
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError):
        source = ""
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def digest_files(names: Sequence[str]) -> str:
    """Of the files that hold these loaded functions, and of the neighbours that those import. Comments don't count."""
    code: dict[Path, str] = {}
    for source in (name.rpartition(":" if ":" in name else ".")[0] for name in names if name not in BUILT_IN):
        is_file = source.endswith(".py")
        path = Path(source if is_file else getattr(sys.modules[source], "__file__", None) or "").resolve()
        if path.suffix == ".py":
            depth = 0 if is_file else source.count(".") + (path.stem == "__init__")
            _read_with_imports(path, path.parents[depth], code)
    return hashlib.sha256("\0".join(code.values()).encode()).hexdigest()[:16]


def _read_with_imports(path: Path, root: Path, code: dict[Path, str]) -> None:
    """Imports are looked for under `root`, unless that is where packages are installed."""
    if path in code or not path.is_file():
        return
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # so it is never imported
        return
    code[path] = ast.unparse(tree)
    for node in () if str(root).startswith(_LIBRARIES) else ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                folder = path.parents[level - 1] if level else root
                for part in filter(None, f"{package}.{alias.name}".split(".")):
                    for file in (folder / f"{part}.py", (folder := folder / part) / "__init__.py"):
                        _read_with_imports(file, root, code)


def _import(module: str) -> ModuleType:
    _search_first(Path.cwd())
    return import_module(module)


def _run_file(path: Path) -> ModuleType:
    """Once, however many functions are taken from it. It may import its neighbours, and they it."""
    known = sys.modules.get(path.stem)
    is_imported = known is not None and known is not _LOADED.get(path.stem)
    if known and is_imported and getattr(known, "__file__", None) == str(path):
        return known
    name = f"trainboost_rewards_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = module_from_spec(spec)
        _search_first(path.parent)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))  # an import would leave __pycache__ there
        except BaseException:
            del sys.modules[name]
            raise
        if not is_imported:
            sys.modules[path.stem] = _LOADED[path.stem] = module
    return sys.modules[name]


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        for name in (each for each in _LOADED if (folder / f"{each}.py").exists() or (folder / each).exists()):
            if sys.modules.get(name) is _LOADED[name]:  # this folder has its own
                del sys.modules[name]


def describe_error(error: BaseException) -> str:
    """With the line of the user's own code that led to it."""
    frames = [
        each
        for each in extract_tb(error.__traceback__)
        if not Path(each.filename).is_relative_to(Path(__file__).parents[1])
    ]
    frames = [each for each in frames if "importlib" not in each.filename]
    own = [each for each in frames if not each.filename.startswith(("<", *_LIBRARIES))] or frames[:1]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
