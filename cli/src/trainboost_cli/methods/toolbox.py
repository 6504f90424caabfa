"""The tools and the environment that a model may call. They are loaded and tried before any weights are."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import wraps
from typing import Any

from transformers.utils import get_json_schema
from trl import chat_template_utils as templates

from trainboost import ConfigurationError
from trainboost_cli.methods import reward_functions
from trainboost_cli.methods.time_limit import MainThreadLoop, TimeLimit
from trainboost_kit.data.fields import Example
from trainboost_kit.models.templates import read_default_kwargs, with_default_kwargs, without_default_kwargs

DEFAULT_TIMEOUT = 30.0

_HOOKS = ("reset", "get_reward")  # an environment's methods that are no tools
_OTHER_TEMPLATE = (
    "Train with --chat_template_path qwen2_5, or qwen3 for reasoning. "
    "`trainboost sft` with that flag first teaches a model the template."
)

Function = Callable[..., Any]


class Toolbox:
    def __init__(self, tools: Sequence[str], environment: str | None, timeout: float, rewards: Sequence[str]) -> None:
        self.names = [f"{name}:" if name.endswith(".py") else name for name in (*tools, *filter(None, [environment]))]
        """For `reward_functions.digest_files`."""
        self.loop, self._limit, self._takes_pictures = MainThreadLoop(), TimeLimit(timeout), False
        scorers = []
        for name in rewards:
            with suppress(ConfigurationError):  # whatever uses it reports that
                scorers.append(reward_functions.load(name))
        found = dict.fromkeys(each for name in tools for each in _functions_of(name, scorers))
        self.functions = [*map(self.guarded, found)]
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

    def guarded(self, tool: Function) -> Function:
        """With a time limit, and a result that a chat template can render."""

        def call(*args: Any, **kwargs: Any) -> Any:
            return self._as_content(tool(*args, **kwargs))

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return self._as_content(await tool(*args, **kwargs))

        return self._limit(wraps(tool)(call_async if inspect.iscoroutinefunction(tool) else call))

    def _as_content(self, result: Any) -> Any:
        """TRL takes any list for a message's parts."""
        kinds = {isinstance(each, dict) and str(each.get("type")) for each in result} if type(result) is list else set()
        if "image" in kinds and kinds <= {"image", "text"} and self._takes_pictures:
            return result
        text = "".join(each["text"] for each in result) if kinds == {"text"} else str(result)
        return text.encode(errors="replace").decode()  # no tokenizer takes half of a surrogate pair

    def tools_of(self, environment: Any) -> dict[str, Function]:
        """By name, with the methods of this instance, if there is one."""
        methods = {name: self.guarded(getattr(environment, name)) for name in _methods_of(self.environment)}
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
            result = str({"error": str(error)})
        return {"role": "tool", "name": name, "content": result}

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
        tokenizer, served = getattr(processor, "tokenizer", processor), processor.chat_template
        self._takes_pictures = tokenizer is not processor
        if not self.schemas:
            return served
        if not templates.supports_tool_calling(processor):
            raise ConfigurationError(f"The chat template can't express tool calls and results. {_OTHER_TEMPLATE}")
        defaults = read_default_kwargs(served) if isinstance(served, str) else {}
        with using_template(processor, without_default_kwargs(served) if defaults else served):  # TRL goes by its text
            try:
                templates.add_response_schema(processor)
            except ValueError:
                if not any(getattr(tokenizer, f"response_{kind}", None) for kind in ("template", "schema")):
                    raise ConfigurationError(
                        f"TRL doesn't know the chat template, so it can't parse its tool calls. {_OTHER_TEMPLATE}"
                    ) from None
            if templates.is_chat_template_prefix_preserving(processor):
                return served
            try:
                return with_default_kwargs(templates.get_training_chat_template(processor), defaults)
            except ValueError:
                raise ConfigurationError(
                    f"The chat template rewrites a call once its result follows, which TRL can't do. {_OTHER_TEMPLATE}"
                ) from None


def load_toolbox(
    tools: Sequence[str] | None, environment: str | None, timeout: float | None, rewards: Sequence[str] = ()
) -> Toolbox | None:
    """The functions that `rewards` name are no tools, unless they are named as tools too."""
    if not (tools or environment):
        if timeout is not None:
            raise ConfigurationError("--tool_timeout would have no effect without --tools or --environment. Drop it.")
        return None
    if timeout is not None and not 0 < timeout <= 1e8:
        raise ConfigurationError("--tool_timeout must be a number of seconds above 0, and at most 1e8.")
    return Toolbox(tools or (), environment, timeout or DEFAULT_TIMEOUT, rewards)


@contextmanager
def using_template(processor: Any, template: Any) -> Iterator[None]:
    own, processor.chat_template = processor.chat_template, template
    try:
        yield
    finally:
        processor.chat_template = own


def _functions_of(name: str, rewards: Sequence[Function]) -> Sequence[Function]:
    if not name.endswith(".py"):
        return [reward_functions.load(name, "--tools")]
    module = reward_functions.load_module(name, "--tools")
    own = [key for key, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__]
    public = (getattr(module, key, None) for key in getattr(module, "__all__", [key for key in own if key[0] != "_"]))
    if not (found := [each for each in public if inspect.isroutine(each) and each not in rewards]):
        raise ConfigurationError(f"{name} defines no public function for --tools. A class goes to --environment.")
    return found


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
