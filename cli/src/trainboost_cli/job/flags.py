"""trainboost's own flags for a training job. Reading them imports no torch, so mistakes in them fail at once."""

import argparse
import os
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError, read_yaml
from trainboost_kit.data.examples import check_file, format_of
from trainboost_kit.host.commands import Parser, adapter_base, add_data_flags, check_model_path

# Our short names, and the names that `trl sft` has for the same things.
ALIASES = {
    "model": "model_name_or_path",
    "data": "dataset_name",
    "output": "output_dir",
    "acceleration_framework_config_file": "accel",
    "overwrite_output_dir": "overwrite",
}


def job_parser(command: str, description: str) -> Parser:
    parser = Parser(
        command,
        description,
        epilog="Every flag of `trl sft` works too, with the same meaning: --use_peft, --lora_r, --learning_rate, "
        "--max_steps, --max_length and so on. --help_all lists them.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--model", "--model_name_or_path", "--model-name-or-path", dest="model_name_or_path", metavar="NAME",
        help="a model folder or hub name")  # fmt: skip
    add("--data", "--dataset_name", "--dataset-name", dest="dataset_name", metavar="DATA",
        help="a .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt file, a folder, or a hub name")  # fmt: skip
    add("--output", "--output_dir", "--output-dir", dest="output_dir", metavar="DIR", help="where `train` saves")
    add("--config", metavar="FILE", help="a YAML file of flags, as for `trl sft`; the command line wins")
    add("--accel", "--acceleration_framework_config_file", metavar="FILE",
        help="a YAML file that picks plugins, or `none` for stock (default: those that are on by default)")  # fmt: skip
    add("--allocator", choices=["keep", "return", "system"],
        help="on a CPU, `keep` reuses freed memory, which is fastest; `return` is smallest")  # fmt: skip
    add("--memory_budget", metavar="SIZE",
        help="leave the weights on disk, and use at most this much memory, such as 4GiB; needs --use_peft")  # fmt: skip
    add("--eval_fraction", type=float, metavar="X", help="hold this share of the rows out (default: 0)")
    add_data_flags(parser)
    add("--help_all", action="store_true", help="list the flags of `trl sft` too")
    return parser


def add_run_flags(parser: Parser) -> None:
    """Add the flags of `train`, which `plan` passes on."""
    add = parser.add_argument
    add("--eval_data", metavar="DATA", help="held-out data; its loss is shown before and after")
    add("--sample_prompt", metavar="TEXT", help="a prompt to answer before and after")
    add("--resume_from_checkpoint", nargs="?", const="true", metavar="DIR", help="(default: the last one in --output)")
    add("--overwrite", "--overwrite_output_dir", action="store_true", help="replace the run that --output holds")


def read_flags(parser: Parser, argv: list[str], needs_data: bool = True) -> tuple[dict[str, Any], list[str]]:
    """The settings from `--config` and from our own flags, and the flags that are left for TRL."""
    namespace, rest = parser.parse_known_args(argv)
    given = vars(namespace)
    if given.get("help_all"):
        from trainboost_cli.job.arguments import trl_parser

        print(parser.format_help(), trl_parser().format_help(), sep="\n")
        parser.exit()
    settings = {**_read_config(given.pop("config", None)), **given}
    if not settings.get("model_name_or_path"):
        parser.error("No model was named. Add --model, with a folder or a hub name")
    if needs_data and not settings.get("dataset_name") and not settings.get("datasets"):
        parser.error("No data was named. Add --data, with a file or a hub name")
    if not isinstance(fraction := settings.get("eval_fraction", 0), int | float) or not 0 <= fraction < 1:
        parser.error("--eval_fraction must be at least 0 and below 1")
    check_model_path(name := str(settings["model_name_or_path"]))
    if (base := adapter_base(name)) is not None:
        raise ConfigurationError(
            f"{name} holds an adapter. Give --model its base, {base}. To carry a run on, add --resume_from_checkpoint."
        )
    if Path(name).is_dir():  # an adapter records this name, and must find its base from any folder
        settings["model_name_or_path"] = str(Path(name).resolve())
    for key in ("dataset_name", "eval_data"):
        if settings.get(key):
            check_data_path(str(settings[key]))
    return settings, rest


def _read_config(path: str | None) -> dict[str, Any]:
    config = read_yaml(path) if path else {}
    environment = config.pop("env", None) or {}
    if not isinstance(environment, dict):
        raise ConfigurationError(f"'env' in {path} must map names of environment variables to values.")
    os.environ.update({str(name): str(value) for name, value in environment.items()})
    for alias, name in ALIASES.items():
        if alias in config and name in config:
            raise ConfigurationError(f"{path} sets both '{alias}' and '{name}', which mean the same. Keep one.")
    return {ALIASES.get(key, key): value for key, value in config.items()}


def check_data_path(name: str) -> None:
    path = Path(name)
    if path.is_file() or (not path.exists() and (format_of(path) or name.startswith((".", "/", "~")))):
        check_file(path)
