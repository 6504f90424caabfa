"""Opens a model or an adapter for inference. It imports nothing heavy, so that flags are checked at once."""

import json
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_cli.job.template_files import find_template
from trainboost_cli.job.tools import add_tool_flags
from trainboost_cli.terminal import printable
from trainboost_kit.models.load_errors import explaining_load

if TYPE_CHECKING:
    from trainboost_cli.methods.toolbox import Toolbox
    from trainboost_kit.models.saved import SavedModel
    from trainboost_kit.models.training_record import PromptForm


def add_opening_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--chat_template_kwargs", type=_json_object, default={}, metavar="JSON", help="(default: as in training)")
    add("--chat_template_path", metavar="NAME", help="a Jinja file, or a name such as qwen3 (default: the model's own)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="(default: what suits the device)")
    add("--trust_remote_code", action="store_true", help="run the Python code that comes with the model")
    add("--memory_budget", metavar="SIZE", help="leave the weights on disk, and use at most this, such as 2GiB")
    add("--base", metavar="NAME", help="where an adapter's base is now (default: where the adapter says)")
    add("--as_is", action="store_true", help="take the base as it is: don't quantise it as in training, or compare it")
    add_tool_flags(parser)
    add("--max_tool_calling_iterations", type=int, metavar="N", help="turns that may call tools (default: any number)")


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise ArgumentTypeError("""must be a JSON object, such as '{"enable_thinking": true}'""")


def open_toolbox(flags: Mapping[str, Any]) -> "Toolbox | None":
    from trainboost_cli.methods.toolbox import load_toolbox

    if (turns := flags["max_tool_calling_iterations"]) is not None:
        if not (flags["tools"] or flags["environment"]):
            raise ConfigurationError("--max_tool_calling_iterations needs --tools or --environment. Drop it.")
        if turns < 0:
            raise ConfigurationError("--max_tool_calling_iterations must be at least 0.")
    return load_toolbox(flags["tools"], flags["environment"], flags["tool_timeout"])


def missing_tools(saved: "SavedModel", toolbox: "Toolbox | None") -> list[str]:
    """A note, if it lacks tools that it was trained with. Their code runs only when a flag names it."""
    given = {each["function"]["name"] for each in toolbox.schemas} if toolbox else set()
    names = ", ".join(each for each in saved.training.tools if each not in given)
    hint = f"{saved.name} was trained with tools that it lacks here: {names}. Give them with --tools or --environment."
    return [printable(hint)] if names else []


def with_template(processor: Any, name: str | None) -> Any:
    """With the template that --chat_template_path names, if it names one."""
    if path := find_template(name, takes_models=False):
        processor.chat_template = Path(path).read_text(encoding="utf-8")
        getattr(processor, "tokenizer", processor).response_template = None  # which describes the model's own
    return processor


def open_saved(
    name: str, trust_remote_code: bool = False, base: str | None = None, as_is: bool = False
) -> "SavedModel":
    """Read and check all but the weights. It is a language model, a classifier or a reward model."""
    from trainboost_kit.models.loading import require_language_model
    from trainboost_kit.models.saved import SavedModel

    with explaining_load(name, base=base):
        saved = SavedModel(name, trust_remote_code, base, as_is)
    if not saved.adapter and (base or as_is):
        raise ConfigurationError(f"{name} holds no adapter. Drop --{'base' if base else 'as_is'}.")
    with explaining_load(name, base=saved.base):
        if not saved.is_classifier:
            require_language_model(name, saved.config)
    return saved


def load_saved(
    saved: "SavedModel",
    dtype: str | None = None,
    memory_budget: str | None = None,
    has_pictures: bool = False,
    plugins: AccelerationFramework | None = None,
) -> tuple[Any, Any]:
    """The model with `plugins`, or else the default ones, and its tokenizer or for pictures its processor."""
    from trainboost_cli.machine import default_dtype, pick_device
    from trainboost_kit.contracts.head import causal_lm
    from trainboost_kit.models.towers import rejoin

    device = pick_device()
    # On a CPU, dense weights decode as fast in float32, since they keep their size. Packed ones gain from 16 bits.
    dtype = dtype or ("float32" if device == "cpu" and not saved.is_packed else default_dtype(device))
    with explaining_load(saved.name, base=saved.base):
        processor, placement = saved.load_processor() if has_pictures else None, "auto" if device == "cuda" else device
        keep_narrow = (device, dtype) == ("cpu", "float32") and not saved.is_classifier
        model, tokenizer = saved.load(memory_budget, has_pictures, keep_narrow, dtype=dtype, device_map=placement)
    model = rejoin(saved.whole, causal_lm(model)) if saved.whole else model
    if not saved.is_classifier:
        (plugins or default_plugins(saved)).augmentation(model.requires_grad_(False))
    return model, processor or tokenizer


def default_plugins(saved: "SavedModel") -> AccelerationFramework:
    return AccelerationFramework.from_defaults(saved.config, with_loaders=False)


def prompt_form_of(saved: "SavedModel", tokenizer: Any) -> "PromptForm":
    """The form that its prompts had in training, or else the chat template if it has one."""
    return saved.training.prompt_form or ("chat" if tokenizer.chat_template else "plain")
