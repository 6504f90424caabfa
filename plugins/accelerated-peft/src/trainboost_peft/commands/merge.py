"""`trainboost merge`."""

import gc
import json
from argparse import Namespace
from functools import partial
from importlib import import_module
from pathlib import Path

from trainboost import ConfigurationError, TrainboostError
from trainboost.allocator import trim_heap
from trainboost_kit.host.commands import Parser, importing
from trainboost_kit.host.progress import phase
from trainboost_kit.models.load_errors import check_model_path, explaining_load
from trainboost_peft.commands.folder import copy_side_files, new_folder

_FLOAT32_ERROR = 1e-4
_SHARE_OF_EFFECT = 0.25  # how much of the adapter's effect on the logits may be lost by rounding to 16 bits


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
        with importing():
            import_module("trainboost_peft.commands.trained")
        merge_into(folder, flags)
    is_reward_model = len(json.loads((flags.output / "config.json").read_bytes()).get("id2label", ())) == 1
    hint = "" if is_reward_model else f' Try it: trainboost generate --model {flags.output} --prompt "..."'
    print(f"Saved to {flags.output}.{hint}")
    return 0


def merge_into(folder: Path, flags: Namespace) -> None:
    if not _merge(flags, flags.dtype, folder):
        print("Merging again in float32.")
        _release_memory()
        for path in list(folder.glob("model*")):
            path.unlink()
        _merge(flags, "float32", folder)


def _release_memory() -> None:
    """Before the next model is opened. Most tensors are small enough for malloc's heap, which would keep them."""
    gc.collect()
    trim_heap()


def _merge(flags: Namespace, dtype_name: str | None, folder: Path) -> bool:
    """Whether the result is accurate enough. If it isn't, and no wider dtype may be tried, it raises."""
    import torch

    from trainboost_kit.models.adapters import rewrites_base
    from trainboost_kit.models.files import quantization_of
    from trainboost_kit.models.generation import make_savable
    from trainboost_kit.models.saved import SavedModel
    from trainboost_kit.models.training_record import PROBE_TEXT
    from trainboost_peft.commands.trained import centred_logits, check_foldable, load_checked
    from trainboost_peft.patches.merging import merge_adapter

    with explaining_load(flags.model, base=flags.base):
        saved = SavedModel(flags.model, flags.trust_remote_code, base=flags.base, as_is=flags.as_is)
    if saved.adapter is None:
        raise ConfigurationError(
            f"{flags.model} holds no adapter. Give --model a folder that a run with --use_peft wrote."
        )
    check_foldable(saved)
    model, tokenizer = load_checked(saved, flags.as_is, with_tower=True)
    method = quantization_of((saved.whole or model).config).get("quant_method")
    # A classifier's head is new, so its scores before training don't show how much of the update rounding loses.
    dtype_name = dtype_name or ("float32" if saved.is_classifier else None)
    dtype = getattr(torch, dtype_name) if dtype_name else saved.config.dtype or torch.float32
    sample = None if flags.as_is else saved.training.logits
    tokens = torch.tensor([tokenizer(PROBE_TEXT)["input_ids"] + (sample.tokens if sample else [])])
    with model.disable_adapter():
        untrained = centred_logits(model, tokens)
    trained = centred_logits(model, tokens)
    with phase("Merging the adapter"):
        model = merge_adapter(model, dtype, saved.whole)
    if note := make_savable(model):
        print(note)
    with phase("Writing the merged weights"):
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    model = saved.whole = None
    _release_memory()
    # The check runs on the saved files, as stock transformers opens them.
    merged = SavedModel(str(folder), flags.trust_remote_code).load(dtype=dtype, device_map="cpu")[0]
    effect, error = (
        ((each - trained).norm() / trained.norm()).item() for each in (untrained, centred_logits(merged, tokens))
    )

    weights = f"the dequantised {getattr(method, 'value', method)}" if method else "the"
    print(f"Merged into {weights} weights of {saved.base}, in {str(dtype).removeprefix('torch.')}.")
    print(f"Logits: the adapter moves them by {effect:.1e} of their size, and merging by {error:.1e}.")
    # An adapter such as PiSSA rewrites its base, so turning it off doesn't show its effect.
    may_round = dtype != torch.float32 and (dtype_name or not rewrites_base(saved.adapter))
    if error <= max(_FLOAT32_ERROR, _SHARE_OF_EFFECT * effect if may_round else 0):
        if sample:
            distance = sample.distance(partial(centred_logits, merged))
            print(f"They are {distance:.1e} from those recorded as training ended.")
        copy_side_files(saved, folder)
        return True
    if dtype == torch.float32:
        raise TrainboostError("The merged model differs, so nothing was saved. Keep this adapter beside its base.")
    if dtype_name:
        raise TrainboostError(f"Rounding to {dtype_name} loses much of the update. Use --dtype float32.")
    return False
