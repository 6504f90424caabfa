"""`trainboost generate`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainboost import ConfigurationError
from trainboost_cli.run.opening import load_saved, open_saved
from trainboost_cli.run.prompting import choose_sampling, open_agent, prompting_parser, read_flags, standard_input
from trainboost_cli.run.prompts import read_prompts
from trainboost_cli.terminal import show
from trainboost_kit.data.fields import WHOLE_ROW, Example, RowError
from trainboost_kit.data.picture_files import open_picture
from trainboost_kit.host.commands import add_data_flags, importing
from trainboost_kit.host.progress import track

if TYPE_CHECKING:
    from trainboost_kit.models.saved import SavedModel


def run(argv: list[str]) -> int:
    description = "Answer prompts with a model or an adapter. A classifier answers with a label."
    parser = prompting_parser("generate", description, max_new_tokens=256)
    add, source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    source("--prompt", metavar="TEXT", help="the prompt (default: standard input)")
    source("--prompts", type=Path, metavar="FILE", help="one on each line of a text file, or any data file")
    add("--text_pair", metavar="TEXT", help="the second text, for a classifier of pairs")
    add("--batch_size", type=int, default=16, metavar="N", help="prompts that share each pass (default: 16)")
    add("--image", nargs="+", default=[], type=Path, metavar="FILE", help="pictures, which go before each prompt")
    add_data_flags(parser)
    flags = read_flags(parser, argv)
    if flags.prompts and not flags.prompts.is_file():
        raise ConfigurationError(f"{flags.prompts} doesn't exist, or is no file. Check the path.")
    if not flags.prompts:
        is_piped = flags.prompt is None and not sys.stdin.isatty()
        prompt = standard_input().read().removeprefix("\ufeff") if is_piped else flags.prompt
        if not prompt or not prompt.strip():
            parser.error("There is no prompt. Add --prompt or --prompts, or pipe one in")
    pictures = [_read_picture(path) for path in flags.image]

    with importing():
        from trainboost_cli.run.answers import answers, classify, encode_prompt, stream_text
        from trainboost_kit.models.engine import engine_of

    saved = _open(flags)
    examples: list[Example] = (
        read_prompts(flags.prompts, vars(flags), saved.is_classifier) if flags.prompts else [{"prompt": prompt}]
    )
    if flags.text_pair is not None:
        if not saved.is_classifier:
            parser.error("--text_pair is for a classifier. Put the text into --prompt instead")
        examples = [each | {"text_pair": flags.text_pair} for each in examples]
    if saved.training.labels and not saved.training.takes_pairs and any("text_pair" in each for each in examples):
        parser.error("This classifier was trained on one text, not a pair. Give it one, or name it with --text_column")
    if saved.training.takes_pairs and not any("text_pair" in each for each in examples):
        parser.error(f"{flags.model} was trained on pairs of texts. Add --text_pair, or a column 'text_pair'")
    for example in examples:
        example["chat_template_kwargs"] = (example.get("chat_template_kwargs") or {}) | flags.chat_template_kwargs
    if (flags.tools or flags.environment) and (saved.is_classifier or pictures):
        parser.error(f"Tools can't go with {'--image' if pictures else 'a classifier'}. Drop them")
    agent, form = (None, None) if saved.is_classifier else open_agent(saved, flags, examples)

    model, tokenizer = load_saved(saved, flags.dtype, flags.memory_budget, bool(pictures))
    texts: Iterator[str] = (classify(model, tokenizer, each) for each in examples)
    if agent:
        tokenizer, sampling, limit = agent.processor, choose_sampling(model, flags), flags.max_new_tokens
        if not (flags.prompts or pictures or agent.toolbox):
            ids = encode_prompt(tokenizer, examples[0], form, flags.system)
            with closing(engine_of(model).stream(ids, limit, sampling)) as tokens:
                for text in stream_text(tokenizer, tokens, []):
                    show(text, end="")
            show("")
            return 0
        options = {"system": flags.system, "form": form, "pictures": pictures, "batch_size": flags.batch_size}
        texts = answers(model, tokenizer, examples, max_new_tokens=limit, sampling=sampling, **options)
        if agent.toolbox:
            episodes = (agent.begin(each, limit, each.get(WHOLE_ROW, {}), flags.system) for each in examples)
            texts = agent.answers(model, episodes, flags.batch_size, sampling)
    for example, text in zip(track(examples, "Answering") if flags.prompts else examples, texts, strict=True):
        show(_as_line(example, text) if flags.prompts else text)
    return 0


def _as_line(example: Example, answer: str) -> str:
    """A lone question is shown as its text."""
    prompt, others = example["prompt"], example.get(WHOLE_ROW, {})
    prompt = prompt[0]["content"] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    second = {"text_pair": example["text_pair"]} if "text_pair" in example else {}
    line = {"prompt": prompt, **second, "answer": answer}
    for name, value in others.items():
        if name not in ("prompt", *second) or value != line[name]:
            key = name
            while key in line or (key != name and key in others):
                key = f"data_{key}"
            line[key] = value
    # JSON has no NaN, which is how a table's numbers say "none".
    return json.dumps(json.loads(json.dumps(line, default=str), parse_constant=lambda _: None), ensure_ascii=False)


def _read_picture(path: Path) -> Any:
    if not path.is_file():
        raise ConfigurationError(f"The picture {path} doesn't exist. Check the path.")
    try:
        return open_picture(path, f"the picture {path}")
    except RowError as error:
        raise ConfigurationError(f"--image {error}") from None


def _open(flags: Namespace) -> "SavedModel":
    saved = open_saved(name := flags.model, flags.trust_remote_code, flags.base, flags.as_is)
    if saved.is_classifier and saved.config.num_labels == 1:
        raise ConfigurationError(
            f"{name} is a reward model, which writes no text. Give it to `trainboost grpo` or `trainboost rloo`, "
            "as --reward_model_name_or_path."
        )
    is_text_only = saved.is_classifier or (saved.adapter and saved.adapter.is_prompt_learning)
    if flags.image and (is_text_only or not getattr(saved.config, "vision_config", None)):
        raise ConfigurationError(f"{name} takes no pictures. Drop --image, or name a vision-language model.")
    return saved
