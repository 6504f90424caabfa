"""`trainboost generate`."""

import sys
from typing import Any

from trainboost.commands import Parser, check_model_path, explaining_load


def run(argv: list[str]) -> int:
    parser = Parser("generate", "Answer a prompt with a model, or with an adapter that `train` saved.")
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a model folder, an adapter folder or a hub name")
    add("--prompt", metavar="TEXT", help="the prompt (default: standard input)")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt as plain text, with no chat template")
    add("--max_new_tokens", type=int, default=256, metavar="N", help="the longest answer (default: 256)")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, sample (default: 0, the likeliest token)")
    add("--seed", type=int, default=0, help="for sampling (default: 0)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="(default: what suits the device)")
    add("--trust_remote_code", action="store_true", help="run the Python code that comes with the model")
    flags = parser.parse_args(argv)
    check_model_path(flags.model)
    if flags.max_new_tokens < 1 or not flags.temperature >= 0:
        parser.error("--max_new_tokens must be at least 1, and --temperature at least 0")
    prompt = flags.prompt if flags.prompt is not None or sys.stdin.isatty() else sys.stdin.read()
    if not prompt or not prompt.strip():
        parser.error("There is no prompt. Add --prompt, or pipe one in")

    from transformers import TextStreamer, set_seed

    model, tokenizer = _load(flags.model, flags.dtype, flags.trust_remote_code)
    if flags.system and (flags.raw or not tokenizer.chat_template):
        parser.error("--system needs a chat template. Put the text into --prompt instead")
    set_seed(flags.seed)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    options = {"max_new_tokens": flags.max_new_tokens, "temperature": flags.temperature, "streamer": streamer}
    answer(model, tokenizer, prompt, system=flags.system, raw=flags.raw, **options)
    return 0


def answer(
    model: Any,
    tokenizer: Any,
    prompt: str,
    *,
    system: str | None = None,
    raw: bool = False,
    temperature: float = 0.0,
    **options: Any,
) -> str:
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if raw or not tokenizer.chat_template:
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        messages = [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    inputs = {name: inputs[name].to(model.device) for name in ("input_ids", "attention_mask")}
    tokens = model.eval().generate(**inputs, use_cache=True, **sampling, **options)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def _load(name: str, dtype: str | None, trust_remote_code: bool) -> tuple[Any, Any]:
    from trainboost.saved import SavedModel
    from trainboost_cli.machine import default_dtype, pick_device

    device = pick_device()
    with explaining_load(name):
        saved = SavedModel(name, trust_remote_code)
    with explaining_load(f"{name}, or its base {saved.base}" if saved.adapter else name):
        loaded = saved.load(dtype=dtype or default_dtype(device), device_map="auto" if device == "cuda" else device)
    if saved.base_differs:
        print(f"Warning: the weights of {saved.base} are not those that the adapter was trained on.", file=sys.stderr)
    return loaded
