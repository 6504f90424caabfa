"""`trainboost quantize`."""

import json
import time
from argparse import BooleanOptionalAction, Namespace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from trainboost import ConfigurationError
from trainboost_kit.data.examples import Reader
from trainboost_kit.host.commands import Parser, add_data_flags, importing
from trainboost_kit.host.progress import phase, track
from trainboost_kit.models.load_errors import check_model_path, explaining_load
from trainboost_peft.commands.folder import copy_side_files, new_folder
from trainboost_peft.commands.merge import merge_into
from trainboost_peft.quantizing.text import check_text_path, read_windows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def run(argv: list[str]) -> int:
    parser = Parser("quantize", "Make a GPTQ checkpoint from a dense model, and measure what it loses.")
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a model folder or hub name; an adapter is merged first")
    add("--data", required=True, type=Path, metavar="FILE", help="calibration text, or any file that `train` takes")
    add("--output", required=True, type=Path, metavar="DIR", help="a new folder")
    add("--bits", type=int, choices=[2, 3, 4, 8], default=4, help="(default: 4)")
    add("--group_size", type=int, default=128, metavar="N", help="inputs that share a scale; -1 for all (default: 128)")
    add("--act_order", action=BooleanOptionalAction, default=True, help="round the largest inputs first (default: on)")
    add("--sym", action="store_true", help="a symmetric grid: it loses more, but more programs read it")
    add("--damping", type=float, default=0.01, metavar="X", help="a share of the mean squared input (default: 0.01)")
    add("--samples", type=int, default=64, metavar="N", help="windows of text to calibrate on (default: 64)")
    add("--max_length", type=int, default=512, metavar="N", help="tokens in a window (default: 512)")
    add("--eval_data", type=Path, metavar="FILE", help="text for perplexity (default: a held-out part of --data)")
    add("--eval_samples", type=int, default=16, metavar="N", help="windows for perplexity; 0 skips it (default: 16)")
    add("--trust_remote_code", action="store_true", help="run the Python code that comes with the model")
    add_data_flags(parser)
    flags = parser.parse_args(argv)
    if flags.group_size < 1 and flags.group_size != -1:
        parser.error("--group_size must be positive, or -1")
    if flags.samples < 1 or flags.max_length < 2 or flags.eval_samples < 0 or not 0 <= flags.damping <= 1:
        parser.error("--samples must be at least 1, --max_length 2 and --eval_samples 0, and --damping from 0 to 1")
    check_model_path(flags.model)
    for path in filter(None, (flags.data, flags.eval_data)):
        check_text_path(path)
    with new_folder(flags.output) as folder:
        with importing():
            from trainboost_kit.models.loading import require_language_model
            from trainboost_kit.models.saved import SavedModel

        with explaining_load(flags.model):
            saved = SavedModel(flags.model, flags.trust_remote_code)
            if saved.is_classifier:
                raise ConfigurationError(
                    f"{flags.model} scores whole texts, and only language models are calibrated. "
                    "Quantise its base, and train on that."
                )
            require_language_model(flags.model, saved.config)
        if saved.adapter:  # merged beside the staged folder, so that it is removed afterwards
            (merged := folder.with_name(f"{folder.name}.merged")).mkdir()
            merge_into(merged, Namespace(**vars(flags), base=None, as_is=False, dtype=None))
            flags.model = str(merged)
        _quantize(flags, folder)
        copy_side_files(saved, folder)
    print(f"Saved to {flags.output}. Train on it: trainboost train --model {flags.output} --use_peft --data ...")
    return 0


def _quantize(flags: Namespace, folder: Path) -> None:
    import torch
    from transformers import AutoTokenizer

    from trainboost_kit.models.files import quantization_of
    from trainboost_kit.models.generation import make_savable
    from trainboost_kit.models.structure import decoder_layers
    from trainboost_peft.patches.experts.split import split_experts
    from trainboost_peft.patches.gptq.settings import SETTINGS_FILE, new_settings
    from trainboost_peft.patches.records import start_records
    from trainboost_peft.patches.source import Source
    from trainboost_peft.quantizing.calibration import quantize_blocks
    from trainboost_peft.quantizing.perplexity import perplexity

    with explaining_load(flags.model):
        source = Source(flags.model, {"dtype": "auto", "trust_remote_code": flags.trust_remote_code})
        if quantization_of(source.config) or source.find(SETTINGS_FILE):
            raise ConfigurationError(f"{flags.model} is quantised already. Give --model the dense one.")
        tokenizer = AutoTokenizer.from_pretrained(flags.model, trust_remote_code=flags.trust_remote_code)
    limit = getattr(source.config.get_text_config(), "max_position_embeddings", None) or flags.max_length
    calibration, held_out = map(torch.tensor, _read_text(flags, tokenizer, min(flags.max_length, limit)))
    with explaining_load(flags.model), phase("Loading the model"):
        model = source.load(as_saved=source.config.get_text_config() is not source.config)  # with any vision tower
    if note := make_savable(model):
        print(note)
    device, dense_bytes = torch.device("cuda" if torch.cuda.is_available() else "cpu"), model.get_memory_footprint()
    measure = phase("Measuring perplexity")(perplexity)
    if len(held_out):
        before = measure(model, held_out, device)
        print(f"Perplexity before: {before:.2f}", flush=True)
    else:
        perplexity(model, calibration[:1, :2], device)  # which fails on a model that gives NaN

    settings = new_settings(flags.bits, flags.group_size, flags.sym, flags.act_order)
    settings |= {"damp_percent": flags.damping, "meta": {"quantizer": [f"trainboost:{version('trainboost-peft')}"]}}
    split_experts(model)
    start, blocks = time.perf_counter(), quantize_blocks(model, calibration, settings, device)
    for _ in track(blocks, "Quantising layers", len(decoder_layers(model))):
        pass
    (record, experts, _), seconds = start_records(model), time.perf_counter() - start
    print(f"Quantised {len(record.patched)} linear layers on {calibration.numel():,} tokens in {seconds:,.0f} s.")
    if left := [*record.left, *experts.left]:
        print(f"Left dense: {len(left)} modules, such as {left[0]}.")
    print(f"Size: {dense_bytes / 1e6:,.0f} MB before, {model.get_memory_footprint() / 1e6:,.0f} MB after")
    if len(held_out):
        after = measure(model, held_out, device)
        print(f"Perplexity: {before:.2f} before, {after:.2f} after, on {held_out.numel():,} held-out tokens")

    model.config.quantization_config = settings
    with phase("Writing the quantised weights"):
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2))


@phase("Reading the text")
def _read_text(
    flags: Namespace, tokenizer: "PreTrainedTokenizerBase", length: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Windows to calibrate on, and others to measure perplexity on."""

    def read(path: Path, most: int, least: int) -> list[list[int]]:
        windows = read_windows(path, tokenizer, length, most, Reader.from_flags(vars(flags)))
        if len(windows) < least:
            raise ConfigurationError(f"{path} has fewer than {least * length} tokens. Add text, or lower --max_length.")
        return windows

    if flags.eval_data or not flags.eval_samples:
        held_out = read(flags.eval_data, flags.eval_samples, 1) if flags.eval_samples else []
        calibration = read(flags.data, flags.samples, 1)
    else:
        windows = read(flags.data, flags.samples + flags.eval_samples, 2)
        kept = max(1, len(windows) * flags.samples // (flags.samples + flags.eval_samples))
        calibration, held_out = windows[:kept], windows[kept:]
    if len(calibration) < flags.samples:
        print(f"{flags.data} fills only {len(calibration)} of the {flags.samples} calibration windows.")
    return calibration, held_out
