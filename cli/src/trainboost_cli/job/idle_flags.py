"""Finds the flags that would have no effect, since they only tune something that is off."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from trainboost_cli.job.yaml_values import listed

SWITCHES = {
    "use_peft": ("lora_*", "use_rslora", "use_dora"),
    "load_in_4bit": ("bnb_4bit_*", "use_bnb_nested_quant"),
    "packing": ("packing_strategy",),
    "eval_strategy": ("eval_steps", "eval_delay", "dataset_test_split"),
    "save_strategy": ("save_steps",),
    "logging_strategy": ("logging_steps",),
    "sync_ref_model": ("ref_model_*",),
    "use_vllm": ("vllm_*",),
    "push_to_hub": ("hub_model_id", "hub_private_repo", "hub_strategy", "hub_revision", "hub_always_push"),
}
"""Each feature's flag, with the flags that tune it. If the user turns it off explicitly, those are ignored."""
OFF = (False, "no")


def tuned_by(switch: str, names: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in SWITCHES[switch])]


def find_idle_flags(
    values: Mapping[str, Any], typed: Collection[str], in_file: Collection[str], changed: Collection[str]
) -> str:
    """A line about each flag with no effect. `changed` are the settings that differ from their defaults.

    A config file may keep settings for a feature that it turns off, but a flag `typed` on the command line must work.
    """
    lines, is_used = [], {"packing_strategy": values.get("eval_packing"), "dataset_test_split": values.get("eval_data")}
    is_used |= dict.fromkeys(
        ("eval_steps", "eval_delay"), values.get("early_stopping_patience") and values["eval_strategy"] == "no"
    )
    for switch in SWITCHES:
        names, is_strategy = tuned_by(switch, changed), switch.endswith("_strategy")
        if values.get(switch) not in OFF:
            counts_steps = not is_strategy or values[switch] == "steps"
            names = [] if counts_steps else [name for name in names if name.endswith("_steps") and name in typed]
        elif switch in typed:
            continue
        elif switch in in_file:
            names = [name for name in names if name in typed]
        if flags := ", ".join(f"--{name}" for name in names if not is_used.get(name)):
            cure = f"--{switch}{' steps' * is_strategy}"
            lines.append(f"{flags} would have no effect without {cure}. Add {cure}, or drop {flags}.")
    held_out = [*map(Path, listed(values.get("eval_data")))]
    data = [*map(Path, listed(values["dataset_name"])), *held_out]
    has_no_parts = data and all(each.is_file() and each.suffix.lower() != ".xlsx" for each in data)
    has_no_splits = values.get("eval_fraction") or (held_out and all(map(Path.is_file, held_out)))
    clashes = {
        "--dataset_test_split would have no effect beside --eval_fraction, or a file as --eval_data. Drop it.": (
            "dataset_test_split" in changed and has_no_splits and not lines
        ),
        "--truncation_mode would have no effect with --packing. Drop one.": (
            values.get("packing") and "truncation_mode" in changed
        ),
        "--lr_scheduler_type constant has no warm-up. Make it constant_with_warmup, or drop --warmup_steps.": (
            values["warmup_steps"] and values["lr_scheduler_type"] == "constant"
        ),
        "--load_in_8bit would have no effect beside --load_in_4bit. Drop one.": (
            values["load_in_4bit"] and values["load_in_8bit"]
        ),
        "--data would not be read beside the `datasets` of the --config file. Add it to them, or drop one.": (
            values["dataset_name"] and values["datasets"]
        ),
        "--dataset_config, or --sheet, is for a workbook or a hub data set, and not for this file. Drop it.": (
            values["dataset_config"] and has_no_parts
        ),
    }
    return "\n".join(lines + [line for line, applies in clashes.items() if applies])
