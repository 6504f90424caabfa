"""The tools and the environment that a model may call. They are loaded and tried before any weights are."""

import asyncio
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from copy import deepcopy
from functools import partial, wraps
from typing import Any

from transformers.utils import get_json_schema
from trl import chat_template_utils as templates

from trainboost import ConfigurationError
from trainboost_cli.methods import reward_functions
from trainboost_cli.methods.time_limit import MainThreadLoop, TimeLimit
from trainboost_kit.data.fields import Example
from trainboost_kit.models.templates import read_default_kwargs, with_default_kwargs, without_default_kwargs
from trainboost_kit.patching.attributes import replacing

_DEFAULT_TIMEOUT = 30.0
_LONGEST_RESULT = 1_000_000  # characters; tokenizing takes some hundred bytes for each
_REWARD_ARGUMENTS = {"completions", "completion_ids", "environments"}
_HOOKS = ("reset", "get_reward")  # an environment's methods that are no tools
_OTHER_TEMPLATE = (
    "Train with --chat_template_path qwen2_5, or qwen3 for reasoning. "
    "`trainboost sft` with that flag first teaches a model the template."
)

Function = Callable[..., Any]


class Toolbox:
    def __init__(self, tools: Sequence[str], environment: str | None, timeout: float) -> None:
        self.names = [f"{name}:" if name.endswith(".py") else name for name in (*tools, *filter(None, [environment]))]
        """For `reward_functions.digest_files`."""
        self.loop, self._limit, self._takes_pictures = MainThreadLoop(), TimeLimit(timeout), False
        found = dict.fromkeys(each for name in tools for each in _functions_of(name))
        self.functions = [*map(self._guarded, found)]
        self.environment = self._load_environment(environment) if environment else None
        self.schemas = [*map(_schema_of, (*found, *_methods_of(self.environment).values()))]
        names = [each["function"]["name"] for each in self.schemas]
        for name in (name for name in names if names.count(name) > 1):
            raise ConfigurationError(f"Two tools are named {name}, so the model can't tell them apart. Rename one.")

    def _load_environment(self, name: str) -> type:
        kind: Any = reward_functions.load(name, "--environment", "class")
        if not issubclass(type(kind), type) or not inspect.isfunction(getattr(kind, "reset", None)):
            raise ConfigurationError(f"--environment {name} must be a class with a method `reset(self, **row)`.")
        if inspect.iscoroutinefunction(kind.reset):
            raise ConfigurationError(f"TRL doesn't await the `reset` of {name}. Make it a plain method.")
        hooks = {hook: self._limit(getattr(kind, hook)) for hook in _HOOKS if hasattr(kind, hook)}
        hooks["reset"] = _explained(f"{kind.__name__}.reset", hooks["reset"])
        hooks["__init__"] = _explained(f"{kind.__name__}()", self._limit(kind.__init__))
        return type(kind)(kind.__name__, (kind,), {"__module__": kind.__module__, **hooks})

    def _guarded(self, tool: Function) -> Function:
        """With a time limit, and a result that a chat template can render."""

        def call(*args: Any, **kwargs: Any) -> Any:
            result = tool(*args, **kwargs)  # a decorator may hide that it is async
            return self._as_content(asyncio.run(result) if inspect.iscoroutine(result) else result)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return self._as_content(await tool(*args, **kwargs))

        return self._limit(wraps(tool)(call_async if inspect.iscoroutinefunction(tool) else call))

    def _as_content(self, result: Any) -> Any:
        """TRL takes any list for a message's parts."""
        kinds = {isinstance(each, dict) and str(each.get("type")) for each in result} if type(result) is list else set()
        if "image" in kinds and kinds <= {"image", "text"} and self._takes_pictures:
            return result
        text = "".join(each["text"] for each in result) if kinds == {"text"} else str(result)
        if len(text) > _LONGEST_RESULT:
            raise ValueError(f"The result is too long, at {len(text):,} characters.")
        return text.encode(errors="replace").decode()  # no tokenizer takes half of a surrogate pair

    def tools_of(self, environment: Any) -> dict[str, Function]:
        """By name, with the methods of this instance, if there is one."""
        methods = {name: self._guarded(getattr(environment, name)) for name in _methods_of(self.environment)}
        return {each.__name__: each for each in self.functions} | methods

    def answer(self, call: Example, environment: Any) -> Example:
        """The message that answers a parsed call, as TRL's loop words it."""
        name, tools = call["function"]["name"], self.tools_of(environment)
        try:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            result = tools[name](**call["function"]["arguments"])
            result = self.loop.run_until_complete(result) if inspect.iscoroutine(result) else result
        except Exception as error:
            result = {"error": str(error)}
        return {"role": "tool", "name": name, "content": str(result)}

    def start(self, row: Example) -> tuple[Any, Any]:
        """A new environment for this row, if there is a class, and the prompt with what its `reset` adds."""
        if isinstance(prompt := row["prompt"], str):
            raise ConfigurationError(
                "Tools are called in a conversation, and these prompts are plain text. "
                "Add --prompt_column prompt, which makes each a user's message."
            )
        environment = self.environment() if self.environment else None
        if environment is None or (seen := environment.reset(**deepcopy(row))) is None:
            return environment, prompt
        if not isinstance(seen, str | list):
            raise ConfigurationError(
                f"{type(environment).__name__}.reset returns {repr(seen)[:80]}. It must return text, or None."
            )
        parts: list[Any] = [prompt[-1]["content"], seen]
        if any(isinstance(each, list) for each in parts):
            parts = [[{"type": "text", "text": each}] if isinstance(each, str) else each for each in parts]
        return environment, [*prompt[:-1], {**prompt[-1], "content": parts[0] + parts[1]}]

    def prepare(self, processor: Any) -> Any:
        """Have it parse calls. Returns the template for a tool's results, which must not change the text before it."""
        served, self._takes_pictures = processor.chat_template, hasattr(processor, "tokenizer")
        if not self.schemas:
            return served
        if not templates.supports_tool_calling(processor):
            raise ConfigurationError(f"The chat template can't express tool calls and results. {_OTHER_TEMPLATE}")
        if not add_parser(processor):
            raise ConfigurationError(
                f"TRL doesn't know the chat template, so it can't parse its tool calls. {_OTHER_TEMPLATE}"
            )
        with _as_published(processor) as defaults:
            if templates.is_chat_template_prefix_preserving(processor):
                return served
            try:
                return with_default_kwargs(templates.get_training_chat_template(processor), defaults)
            except ValueError:
                raise ConfigurationError(
                    f"The chat template rewrites a call once its result follows, which TRL can't do. {_OTHER_TEMPLATE}"
                ) from None


def load_toolbox(tools: Sequence[str] | None, environment: str | None, timeout: float | None) -> Toolbox | None:
    if not (tools or environment):
        if timeout is not None:
            raise ConfigurationError("--tool_timeout would have no effect without --tools or --environment. Drop it.")
        return None
    if timeout is not None and not 0 < timeout <= 1e8:
        raise ConfigurationError("--tool_timeout must be a number of seconds above 0, and at most 1e8.")
    with redirect_stdout(sys.stderr):  # `generate` prints its answers there
        return Toolbox(tools or (), environment and str(environment), timeout or _DEFAULT_TIMEOUT)


def add_parser(processor: Any) -> bool:
    """Returns whether answers can be split into reasoning, text and calls."""
    tokenizer = getattr(processor, "tokenizer", processor)
    with suppress(ValueError), _as_published(processor):
        templates.add_response_schema(processor)
    tokenizer.parse_response = partial(_parse_response, tokenizer)
    return any(getattr(tokenizer, f"response_{kind}", None) for kind in ("template", "schema"))


def _parse_response(tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
    """After a ValueError, TRL takes the answer as plain text. Any other error would end the run."""
    try:
        message = type(tokenizer).parse_response(tokenizer, *args, **kwargs)
        json.dumps(deepcopy(message), ensure_ascii=False).encode()  # fails if too deep, or on half a surrogate pair
    except Exception as error:
        raise ValueError("The answer can't be parsed.") from error
    return message


@contextmanager
def _as_published(processor: Any) -> Iterator[Example]:
    """TRL knows a template by its text, so this takes out the defaults that training wrote in, and yields them."""
    defaults = read_default_kwargs(own) if isinstance(own := processor.chat_template, str) else {}
    with replacing(processor, "chat_template", without_default_kwargs(own) if defaults else own):
        yield defaults


def _functions_of(name: str) -> Sequence[Function]:
    if not name.endswith(".py"):
        return [reward_functions.load(name, "--tools")]
    module = reward_functions.load_module(name, "--tools")
    own = [key for key, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__]
    public = (getattr(module, key, None) for key in getattr(module, "__all__", [key for key in own if key[0] != "_"]))
    if not (found := [each for each in public if inspect.isroutine(each) and not _is_reward(each)]):
        raise ConfigurationError(f"{name} defines no public function for --tools. A class goes to --environment.")
    return found


def _is_reward(function: Function) -> bool:
    return not (inspect.isbuiltin(function) or _REWARD_ARGUMENTS.isdisjoint(inspect.signature(function).parameters))


def _methods_of(kind: type | None) -> dict[str, Function]:
    members = inspect.getmembers(kind, inspect.isfunction)
    return {name: each for name, each in members if name not in _HOOKS and not name.startswith("_")}


def _schema_of(tool: Function) -> Example:
    try:
        return get_json_schema(tool)
    except Exception as error:  # the hints are the user's code
        raise ConfigurationError(
            f"The tool {getattr(tool, '__qualname__', tool)} can't be described to the model: {error}\nIt needs a type "
            "hint for each argument, and a docstring with a line for each under `Args:`. "
            "If it is no tool, begin its name with an underscore."
        ) from None


def _explained(name: str, function: Function) -> Function:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            message = f"The environment's {name} failed: {reward_functions.describe_error(error)}"
            if isinstance(error, TimeoutError):
                message += "\nRaise --tool_timeout if it needs longer."
            elif isinstance(error, TypeError) and "argument" in str(error):
                message += f"\nIt is given {', '.join(kwargs) or 'nothing'}, and must take just that."
            raise ConfigurationError(message) from error

    return call
