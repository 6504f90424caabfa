"""`trainboost merge`."""

import gc
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainboost import ConfigurationError, TrainboostError
from trainboost_kit.host.commands import Parser, check_model_path, explaining_load
from trainboost_peft.commands.folder import copy_processor, new_folder

if TYPE_CHECKING:
    from trainboost_kit.contracts.head import Model


_TEXT = "A merged model must answer as its base and adapter did: 12 + 30 = 42, and Paris is the capital of France."
_FLOAT32_ERROR = 1e-4
_SHARE_OF_EFFECT = 0.25  # of the adapter's own effect, which is what rounding to 16 bits may lose


def run(argv: list[str]) -> int:
    parser = Parser("merge", "Fold an adapter into dense weights, for a model that stock transformers opens.")
    add = parser.add_argument
    add("--model", "--adapter", required=True, metavar="NAME", help="an adapter's folder or hub name")
    add("--output", required=True, type=Path, metavar="DIR", help="a new folder")
    add("--base", metavar="NAME", help="where the base model is now (default: where the adapter says)")
    add("--as_is", action="store_true", help="take the base as it is: don't quantise it as in training, or compare it")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="(default: the base's, unless it loses the update)")
    add("--trust_remote_code", action="store_true", help="run the Python code that comes with the model")
    flags = parser.parse_args(argv)
    for name in filter(None, (flags.model, flags.base)):
        check_model_path(name)
    with new_folder(flags.output) as folder:
        if not _merge(flags, flags.dtype, folder):
            print("Merging again in float32.")
            for path in list(folder.glob("model*")):
                path.unlink()
            _merge(flags, "float32", folder)
    print(f'Saved to {flags.output}. Try it: trainboost generate --model {flags.output} --prompt "..."')
    return 0


def _merge(flags: Namespace, dtype_name: str | None, folder: Path) -> bool:
    """Whether the result was near enough to save. If not, and nothing else can be tried, it raises."""
    import torch

    from trainboost_kit.models.files import quantization_of
    from trainboost_kit.models.loading import load_model
    from trainboost_kit.models.saved import SavedModel
    from trainboost_peft.patches.merging import merge_adapter

    with explaining_load(flags.model):
        saved = SavedModel(flags.model, flags.trust_remote_code, base=flags.base, as_is=flags.as_is)
    if saved.adapter is None:
        raise ConfigurationError(
            f"{flags.model} holds no adapter. Give --model a folder that `train --use_peft` wrote."
        )
    if saved.adapter.is_prompt_learning:
        raise ConfigurationError("Prompt-learning adapters change no weight, so they can't be merged. Use it as it is.")
    if getattr(saved.adapter, "layer_replication", None):
        raise ConfigurationError("Replicated layers share weights, so they can't be merged. Use the adapter as it is.")
    with explaining_load(saved.base, "--base"):
        model, tokenizer = saved.load(device_map="cpu")
    if saved.base_differs:
        raise ConfigurationError(
            f"The weights of {saved.base} are not those that the adapter was trained on. "
            "Give --base the right model, or add --as_is to merge into this one anyway."
        )
    method = quantization_of(model.config).get("quant_method")
    dtype = getattr(torch, dtype_name) if dtype_name else saved.config.dtype or torch.float32
    tokens = tokenizer(_TEXT, return_tensors="pt")["input_ids"]
    with model.disable_adapter():
        untrained = _logits(model, tokens)
    trained = _logits(model, tokens)
    merge_adapter(model, dtype).save_pretrained(folder)
    del model
    gc.collect()
    # What is checked is what stock transformers makes of the files.
    merged = load_model(str(folder), dtype=dtype, trust_remote_code=flags.trust_remote_code)
    effect, error = (((each - trained).norm() / trained.norm()).item() for each in (untrained, _logits(merged, tokens)))

    weights = f"the dequantised {getattr(method, 'value', method)}" if method else "the"
    print(f"Merged into {weights} weights of {saved.base}, in {str(dtype).removeprefix('torch.')}.")
    print(f"Logits: the adapter moves them by {effect:.1e} of their size, and merging by {error:.1e}.")
    if error <= max(_FLOAT32_ERROR, 0 if dtype == torch.float32 else _SHARE_OF_EFFECT * effect):
        tokenizer.save_pretrained(folder)
        copy_processor(saved.base, folder)
        return True
    if dtype == torch.float32:
        raise TrainboostError("The merged model differs, so nothing was saved. Keep this adapter beside its base.")
    if dtype_name:
        raise TrainboostError(f"Rounding to {dtype_name} loses much of the update. Use --dtype float32.")
    return False


def _logits(model: "Model", tokens: Any) -> Any:
    """The logits minus each row's mean, which no probability depends on."""
    from trainboost_kit.contracts.head import causal_lm
    from trainboost_peft.quantizing.float32 import in_float32

    with in_float32(causal_lm(model), tokens.device):
        logits = model(input_ids=tokens, use_cache=False).logits
    return logits - logits.mean(-1, keepdim=True)
