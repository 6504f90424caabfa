"""The flags that `generate` and `chat` share: the model, the form of its prompts, and sampling."""

import math
import re
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any, TextIO

from trainboost import ConfigurationError
from trainboost_cli.run.opening import add_opening_flags, missing_tools, open_toolbox, prompt_form_of, with_template
from trainboost_cli.terminal import note
from trainboost_kit.data.fields import WHOLE_ROW
from trainboost_kit.host.commands import Parser
from trainboost_kit.models.load_errors import check_model_path, explaining_load

if TYPE_CHECKING:
    from trainboost_cli.run.episodes import Agent
    from trainboost_kit.data.fields import Example
    from trainboost_kit.models.engine import Sampling
    from trainboost_kit.models.saved import SavedModel
    from trainboost_kit.models.training_record import PromptForm

_SURROGATE = re.compile("[\ud800-\udfff]")  # how Python keeps an invalid byte, which no tokenizer takes
_LEAST_TEMPERATURE = 1e-6  # below it, the scores may overflow, and the likeliest token wins anyway


def prompting_parser(command: str, description: str, max_new_tokens: int) -> Parser:
    parser = Parser(command, description)
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a model folder, an adapter folder or a hub name")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt as plain text, with no chat template")
    add("--max_new_tokens", type=int, default=max_new_tokens, metavar="N", help="in an answer (default: %(default)s)")
    add_opening_flags(parser)
    add = parser.add_argument_group("sampling", "With none of these, each token is the likeliest.").add_argument
    add("--temperature", type=float, metavar="T", help="above 0, sample (default: 0, or 1 with any of the next three)")
    add("--top_p", type=float, metavar="P", help="sample from the likeliest tokens that add up to this probability")
    add("--top_k", type=int, metavar="N", help="sample from this many of the likeliest tokens")
    add("--min_p", type=float, metavar="P", help="leave out tokens below this share of the likeliest's probability")
    add("--use_model_defaults", action="store_true", help="sample as its generation config says; the flags above win")
    add("--seed", type=int, default=0, help="(default: 0)")
    return parser


def read_flags(parser: Parser, argv: list[str]) -> Namespace:
    flags = parser.parse_args(argv)
    for name in ("prompt", "system", "text_pair"):
        if _SURROGATE.search(getattr(flags, name, None) or ""):
            parser.error(f"--{name} is not valid {sys.getfilesystemencoding()}. Convert it")
    for name in filter(None, (flags.model, flags.base)):
        check_model_path(name)
    if flags.raw and (flags.tools or flags.environment or flags.chat_template_path):
        parser.error("--raw uses no chat template, so it takes neither tools nor --chat_template_path. Drop it")
    ranges = dict.fromkeys(("max_new_tokens", "batch_size"), (1, math.inf)) | {"seed": (0, 2**32 - 1)}
    ranges |= dict.fromkeys(("temperature", "top_k"), (0, math.inf)) | dict.fromkeys(("top_p", "min_p"), (0, 1))
    for name, (least, most) in ranges.items():
        if (value := getattr(flags, name, None)) is not None and (value == math.inf or not least <= value <= most):
            parser.error(f"--{name} must be at least {least}{f', and at most {most}' * (most < math.inf)}")
    if flags.temperature and flags.temperature < _LEAST_TEMPERATURE:
        flags.temperature = 0.0
    return flags


def standard_input() -> TextIO:
    """With invalid bytes replaced."""
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(errors="replace")
    return sys.stdin


def open_agent(saved: "SavedModel", flags: Namespace, examples: "list[Example]") -> "tuple[Agent, PromptForm]":
    """Also encodes the examples in their form, so that one which can't be answered fails before the weights load."""
    from jinja2 import TemplateError

    from trainboost_cli.run.answers import encode_prompt
    from trainboost_cli.run.episodes import Agent
    from trainboost_kit.models.files import count_positions

    with explaining_load(saved.name, base=saved.base):
        tokenizer = saved.load_processor() if getattr(flags, "image", None) else saved.load_tokenizer()
    tokenizer, toolbox = with_template(tokenizer, flags.chat_template_path), open_toolbox(vars(flags))
    agent = Agent(tokenizer, saved.config, toolbox, flags.max_tool_calling_iterations)
    form = "chat" if toolbox or flags.chat_template_path else "plain" if flags.raw else prompt_form_of(saved, tokenizer)
    for hint in missing_tools(saved, toolbox):
        note(hint)
    if toolbox:  # which tries the environment
        agent.begin(examples[0], 1, examples[0].get(WHOLE_ROW, {}), flags.system)
    if flags.system and form == "plain":
        raise ConfigurationError("--system needs a model that was trained with a chat template. Put it in the prompt.")
    if flags.chat_template_kwargs and form != "chat":
        raise ConfigurationError("--chat_template_kwargs needs a model that was trained with a chat template. Drop it.")
    positions = count_positions(saved.config.get_text_config())
    cure = "Put --system into the prompt." if flags.system else "Change its messages."
    for number, example in enumerate(examples, 1):
        name = f"prompt {number} of {flags.prompts}" if getattr(flags, "prompts", None) else "the prompt"
        try:
            length = len(encode_prompt(tokenizer, example, form, flags.system))
        except TemplateError as error:
            raise ConfigurationError(f"The chat template refuses {name}: {error}. {cure}") from None
        except TypeError as error:  # a key that is one of `apply_chat_template`'s own arguments, or a wrong value
            raise ConfigurationError(f"Can't render {name}: {error}. Check its chat_template_kwargs.") from None
        if positions and length >= positions:
            raise ConfigurationError(
                f"To answer {name} takes {length + 1:,} positions, and the model has {positions:,}. Shorten it."
            )
    return agent, form


def choose_sampling(model: Any, flags: Namespace) -> "Sampling":
    """Nothing that neither a flag nor the model's file names is used, such as transformers' own top_k of 50."""
    from transformers import set_seed

    from trainboost_kit.models.engine import SAMPLING_FLAGS, Sampling

    def settings_of(source: Any) -> dict[str, Any]:
        return {name: value for name in SAMPLING_FLAGS if (value := getattr(source, name)) is not None}

    set_seed(flags.seed)
    own = settings_of(model.generation_config) if flags.use_model_defaults else {}
    if settings_of(flags) or (flags.use_model_defaults and model.generation_config.do_sample):
        return Sampling(**{"temperature": 1.0, **own, **settings_of(flags)})
    if flags.use_model_defaults:
        note("The model's generation config asks for no sampling, so each token is the likeliest.")
    return Sampling()
