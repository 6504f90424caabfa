"""`trainboost generate`."""

import json
import sys
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError
from trainboost_cli.terminal import printable
from trainboost_kit.data.fields import RowError
from trainboost_kit.data.picture_files import open_picture
from trainboost_kit.data.text import find_encoding, read_lines
from trainboost_kit.host.commands import Parser, check_model_path, explaining_load


def run(argv: list[str]) -> int:
    parser = Parser("generate", "Answer prompts with a model or an adapter. A classifier answers with a label.")
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a model folder, an adapter folder or a hub name")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--prompt", metavar="TEXT", help="the prompt (default: standard input)")
    source("--prompts", type=Path, metavar="FILE", help='one on each line, as text or, in a .jsonl file, as "prompt"')
    add("--batch_size", type=int, default=16, metavar="N", help="prompts that share each pass (default: 16)")
    add("--image", nargs="+", default=[], type=Path, metavar="FILE", help="pictures, which go before each prompt")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt as plain text, with no chat template")
    add("--max_new_tokens", type=int, default=256, metavar="N", help="the longest answer (default: 256)")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, sample (default: 0, the likeliest token)")
    add("--seed", type=int, default=0, help="for sampling (default: 0)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="(default: what suits the device)")
    add("--trust_remote_code", action="store_true", help="run the Python code that comes with the model")
    add("--memory_budget", metavar="SIZE", help="leave the weights on disk, and use at most this, such as 2GiB")
    flags = parser.parse_args(argv)
    check_model_path(flags.model)
    if flags.max_new_tokens < 1 or flags.batch_size < 1 or not flags.temperature >= 0:
        parser.error("--max_new_tokens and --batch_size must be at least 1, and --temperature at least 0")
    if flags.prompts:
        prompts = _read_prompts(flags.prompts)
    else:
        prompt = flags.prompt if flags.prompt is not None or sys.stdin.isatty() else sys.stdin.read()
        if not prompt or not prompt.strip():
            parser.error("There is no prompt. Add --prompt or --prompts, or pipe one in")
        prompts = [prompt]
    pictures = [_read_picture(path) for path in flags.image]

    from transformers import TextStreamer, set_seed

    from trainboost_cli.run.answers import answer, answers, classify
    from trainboost_kit.models.classifiers import is_classifier

    model, tokenizer, form = _load(
        flags.model, flags.dtype, flags.trust_remote_code, flags.memory_budget, bool(pictures)
    )
    if is_classifier(model.config):
        for prompt in prompts:
            label = classify(model, tokenizer, prompt)
            _show(json.dumps({"prompt": prompt, "answer": label}, ensure_ascii=False) if flags.prompts else label, "\n")
        return 0
    form = "plain" if flags.raw else form or ("chat" if tokenizer.chat_template else "plain")
    if flags.system and form == "plain":
        parser.error("--system needs a model that was trained with a chat template. Put the text into --prompt instead")
    set_seed(flags.seed)
    options = {"form": form, **{name: getattr(flags, name) for name in ("system", "temperature", "max_new_tokens")}}
    options["pictures"] = pictures
    if not flags.prompts:
        streamer = TextStreamer(getattr(tokenizer, "tokenizer", tokenizer), skip_prompt=True, skip_special_tokens=True)
        streamer.on_finalized_text = lambda text, stream_end=False: _show(text, "\n" if stream_end else "")
        answer(model, tokenizer, prompts[0], streamer=streamer, **options)
        return 0
    for start in range(0, len(prompts), flags.batch_size):
        batch = prompts[start : start + flags.batch_size]
        for prompt, text in zip(batch, answers(model, tokenizer, batch, **options), strict=True):
            _show(json.dumps({"prompt": prompt, "answer": text}, ensure_ascii=False), "\n")
    return 0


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


def _read_prompts(path: Path) -> list[str]:
    if path.suffix.lower() in (".json", ".csv", ".tsv", ".parquet"):
        raise ConfigurationError(
            f"{path} is neither plain text nor .jsonl. Put one prompt on each line of a .txt file."
        )
    lines = (line.removesuffix("\n") for line in read_lines(path, find_encoding(path)))
    is_json = path.suffix.lower() == ".jsonl"
    prompts = [_prompt_in(line, path, at) if is_json else line for at, line in enumerate(lines, 1) if line.strip()]
    if not prompts:
        raise ConfigurationError(f"{path} holds no prompt. Put one on each line.")
    return prompts


def _prompt_in(line: str, path: Path, number: int) -> str:
    try:
        prompt = json.loads(line)["prompt"]
    except (ValueError, TypeError, KeyError):
        prompt = None
    if not isinstance(prompt, str) or not prompt.strip():
        raise ConfigurationError(f'Line {number} of {path} has no prompt. Write it as {{"prompt": "some text"}}.')
    return prompt


def _load(
    name: str, dtype: str | None, trust_remote_code: bool, memory_budget: str | None, has_pictures: bool
) -> tuple[Any, Any, Any]:
    """The model, its tokenizer, and the form of the prompts that it was trained on."""
    from trainboost_cli.machine import default_dtype, pick_device
    from trainboost_kit.models.saved import SavedModel

    device = pick_device()
    with explaining_load(name):
        saved = SavedModel(name, trust_remote_code)
    with explaining_load(name, base=saved.base):
        if saved.is_classifier and saved.config.num_labels == 1:
            raise ConfigurationError(
                f"{name} is a reward model, which writes no text. Give it to `trainboost grpo` or `trainboost rloo`, "
                "as --reward_model_name_or_path."
            )
        if has_pictures and (
            not getattr(saved.config, "vision_config", None) or (saved.adapter and not saved.as_saved)
        ):
            raise ConfigurationError(f"{name} takes no pictures. Drop --image, or name a vision-language model.")
        processor, saved.as_saved = saved.load_processor() if has_pictures else None, has_pictures or saved.as_saved
        dtype = dtype or ("float32" if device == "cpu" else default_dtype(device))
        model, tokenizer = saved.load(memory_budget, dtype=dtype, device_map="auto" if device == "cuda" else device)
    if saved.base_differs:
        print(f"Warning: the weights of {saved.base} are not those that the adapter was trained on.", file=sys.stderr)
    return model, processor or tokenizer, saved.training.prompt_form
