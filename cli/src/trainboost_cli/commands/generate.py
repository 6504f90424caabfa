"""`trainboost generate`."""

import json
import sys
from argparse import Namespace
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainboost import AccelerationFramework, ConfigurationError
from trainboost_cli.run.prompts import read_prompts
from trainboost_cli.terminal import printable
from trainboost_kit.data.fields import Example, RowError
from trainboost_kit.data.picture_files import open_picture
from trainboost_kit.host.commands import Parser, add_data_flags, importing
from trainboost_kit.host.progress import phase, track
from trainboost_kit.models.load_errors import check_model_path, explaining_load

if TYPE_CHECKING:
    from trainboost_kit.models.saved import SavedModel


def run(argv: list[str]) -> int:
    parser = Parser("generate", "Answer prompts with a model or an adapter. A classifier answers with a label.")
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a model folder, an adapter folder or a hub name")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--prompt", metavar="TEXT", help="the prompt (default: standard input)")
    source("--prompts", type=Path, metavar="FILE", help="one on each line of a text file, or any data file")
    add("--text_pair", metavar="TEXT", help="the second text, for a classifier of pairs")
    add("--batch_size", type=int, default=16, metavar="N", help="prompts that share each pass (default: 16)")
    add("--image", nargs="+", default=[], type=Path, metavar="FILE", help="pictures, which go before each prompt")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt as plain text, with no chat template")
    add("--chat_template_kwargs", type=json.loads, default={}, metavar="JSON", help="(default: as in training)")
    add("--max_new_tokens", type=int, default=256, metavar="N", help="the longest answer (default: 256)")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, sample (default: 0, the likeliest token)")
    add("--seed", type=int, default=0, help="for sampling (default: 0)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="(default: what suits the device)")
    add("--trust_remote_code", action="store_true", help="run the Python code that comes with the model")
    add("--memory_budget", metavar="SIZE", help="leave the weights on disk, and use at most this, such as 2GiB")
    add("--base", metavar="NAME", help="where an adapter's base is now (default: where the adapter says)")
    add("--as_is", action="store_true", help="take the base as it is: don't quantise it as in training, or compare it")
    add_data_flags(parser)
    flags = parser.parse_args(argv)
    for name in filter(None, (flags.model, flags.base)):
        check_model_path(name)
    if not isinstance(flags.chat_template_kwargs, dict):
        parser.error("""--chat_template_kwargs must be a JSON object, such as '{"enable_thinking": true}'""")
    if flags.max_new_tokens < 1 or flags.batch_size < 1 or not flags.temperature >= 0:
        parser.error("--max_new_tokens and --batch_size must be at least 1, and --temperature at least 0")
    if flags.prompts and not flags.prompts.is_file():
        raise ConfigurationError(f"{flags.prompts} doesn't exist. Check the path.")
    if not flags.prompts:
        prompt = flags.prompt if flags.prompt is not None or sys.stdin.isatty() else sys.stdin.read()
        if not prompt or not prompt.strip():
            parser.error("There is no prompt. Add --prompt or --prompts, or pipe one in")
    pictures = [_read_picture(path) for path in flags.image]

    with importing():
        from transformers import TextStreamer, set_seed

        from trainboost_cli.job.vocabulary import tokenizer_of
        from trainboost_cli.run.answers import answers, classify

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
    model, tokenizer = _load(saved, flags)
    if saved.is_classifier:
        for example in track(examples, "Classifying"):
            label = classify(model, tokenizer, example)
            _show(_as_line(example, label) if flags.prompts else label, "\n")
        return 0
    form = "plain" if flags.raw else saved.training.prompt_form or ("chat" if tokenizer.chat_template else "plain")
    if flags.system and form == "plain":
        parser.error("--system needs a model that was trained with a chat template. Put the text into --prompt instead")
    if flags.chat_template_kwargs and form != "chat":
        parser.error("--chat_template_kwargs needs a model that was trained with a chat template. Drop it")
    set_seed(flags.seed)
    options = {"form": form, **{name: getattr(flags, name) for name in ("system", "temperature", "max_new_tokens")}}
    options["pictures"] = pictures
    for example in examples:
        example["chat_template_kwargs"] = (example.get("chat_template_kwargs") or {}) | flags.chat_template_kwargs
    if not flags.prompts:
        streamer = TextStreamer(tokenizer_of(tokenizer), skip_prompt=True, skip_special_tokens=True)
        streamer.on_finalized_text = lambda text, stream_end=False: _show(text, "\n" if stream_end else "")
        answers(model, tokenizer, examples, streamer=streamer, **options)
        return 0
    # A processor renders a batch with one set of variables.
    groups = groupby(examples, lambda each: pictures and (each["chat_template_kwargs"], each.get("tools")))
    with phase("Answering", len(examples)) as answered:
        for _, group in groups:
            while batch := list(islice(group, flags.batch_size)):
                for example, text in zip(batch, answers(model, tokenizer, batch, **options), strict=True):
                    _show(_as_line(example, text), "\n")
                answered.done += len(batch)
    return 0


def _as_line(example: Example, answer: str) -> str:
    """A lone question is shown as its text."""
    prompt = example["prompt"]
    prompt = prompt[0]["content"] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    second = {"text_pair": example["text_pair"]} if "text_pair" in example else {}
    return json.dumps({"prompt": prompt, **second, "answer": answer}, ensure_ascii=False)


def _show(text: str, end: str) -> None:
    """Print the text, with control characters escaped unless the output is a pipe."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def _read_picture(path: Path) -> Any:
    if not path.is_file():
        raise ConfigurationError(f"The picture {path} doesn't exist. Check the path.")
    try:
        return open_picture(path, f"the picture {path}")
    except RowError as error:
        raise ConfigurationError(f"--image {error}") from None


def _open(flags: Namespace) -> "SavedModel":
    from trainboost_kit.models.loading import require_language_model
    from trainboost_kit.models.saved import SavedModel

    name = flags.model
    with explaining_load(name, base=flags.base):
        saved = SavedModel(name, flags.trust_remote_code, flags.base, flags.as_is)
    if not saved.adapter and (flags.base or flags.as_is):
        raise ConfigurationError(f"{name} holds no adapter. Drop --{'base' if flags.base else 'as_is'}.")
    with explaining_load(name, base=saved.base):
        if not saved.is_classifier:
            require_language_model(name, saved.config)
        elif saved.config.num_labels == 1:
            raise ConfigurationError(
                f"{name} is a reward model, which writes no text. Give it to `trainboost grpo` or `trainboost rloo`, "
                "as --reward_model_name_or_path."
            )
        is_text_only = saved.is_classifier or (saved.adapter and saved.adapter.is_prompt_learning)
        if flags.image and (is_text_only or not getattr(saved.config, "vision_config", None)):
            raise ConfigurationError(f"{name} takes no pictures. Drop --image, or name a vision-language model.")
    return saved


def _load(saved: "SavedModel", flags: Namespace) -> tuple[Any, Any]:
    """The model, and its tokenizer or for pictures its processor."""
    from trainboost_cli.machine import default_dtype, pick_device
    from trainboost_kit.contracts.head import causal_lm
    from trainboost_kit.models.towers import rejoin

    device, has_pictures = pick_device(), bool(flags.image)
    # On a CPU, dense weights decode as fast in float32, since they keep their size. Packed ones gain from 16 bits.
    dtype = flags.dtype or ("float32" if device == "cpu" and not saved.is_packed else default_dtype(device))
    with explaining_load(saved.name, base=saved.base):
        processor, placement = saved.load_processor() if has_pictures else None, "auto" if device == "cuda" else device
        keep_narrow = (device, dtype) == ("cpu", "float32") and not saved.is_classifier
        model, tokenizer = saved.load(flags.memory_budget, has_pictures, keep_narrow, dtype=dtype, device_map=placement)
    model = rejoin(saved.whole, causal_lm(model)) if saved.whole else model
    if not saved.is_classifier:
        AccelerationFramework.from_defaults(saved.config, with_loaders=False).augmentation(model.requires_grad_(False))
    return model, processor or tokenizer
