"""trainboost's own flags for a training job. Reading them imports no torch, so mistakes in them fail at once."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError
from trainboost_cli.job.key_names import ALIASES, unknown_keys_error
from trainboost_cli.job.tools import TOOL_KEYS, add_tool_flags
from trainboost_cli.job.trainer_flags import trainer_flags
from trainboost_cli.job.yaml_values import listed, read_config, typed
from trainboost_cli.methods import DEFAULT, SUMMARIES
from trainboost_kit.data.examples import check_file, format_of
from trainboost_kit.host.commands import Parser, add_data_flags, check_repeats, importing
from trainboost_kit.models.files import absolute_name
from trainboost_kit.models.load_errors import check_model_path

TORCHRUN_KEYS = (
    *("max_restarts", "monitor_interval", "rdzv_backend", "rdzv_conf", "rdzv_endpoint", "rdzv_id"),
    *("local_addr", "local_ranks_filter", "log_dir", "redirects", "role", "start_method", "tee"),
)
"""Keys of a --config file that go to torchrun as they are."""
PLACEMENT_KEYS = ("nnodes", "node_rank", "master_addr", "master_port", *TORCHRUN_KEYS)


def job_parser(command: str, description: str, method: str | None = None) -> Parser:
    """With no `method`, a flag chooses it."""
    parser = Parser(
        command,
        description,
        epilog="The trainer's flags work too, as in TRL's commands: --use_peft, --lora_r, --learning_rate, "
        "--max_steps and so on. --help_all lists them.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    if method is None:
        add("--method", choices=SUMMARIES, metavar="NAME", help=f"{', '.join(SUMMARIES)} (default: {DEFAULT})")
    add("--model", "--model_name_or_path", "--model-name-or-path", dest="model_name_or_path", metavar="NAME",
        help="a model folder or hub name; an adapter is trained further")  # fmt: skip
    add("--data", "--dataset_name", "--dataset-name", dest="dataset_name", nargs="+", metavar="DATA",
        help="a .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt file, a folder of those or of documents, "
        "or a hub name; several are mixed")  # fmt: skip
    add("--data_weights", nargs="+", type=float, metavar="X",
        help="the sources' shares of the rows, such as 3 1; those that fall short are repeated")  # fmt: skip
    add("--output", "--output_dir", "--output-dir", dest="output_dir", metavar="DIR", help="where training saves")
    add("--config", metavar="FILE", help="a YAML file of flags, as for TRL's commands; the command line wins")
    add("--accel", "--acceleration_framework_config_file", metavar="FILE",
        help="a YAML file that picks plugins, or `none` for stock (default: those that are on by default)")  # fmt: skip
    add("--allocator", choices=["keep", "return", "system"],
        help="on a CPU, have malloc `keep` or `return` freed memory (default: as the job needs)")  # fmt: skip
    add("--memory_budget", metavar="SIZE",
        help="leave the weights on disk, and use at most this much memory, such as 4GiB; needs --use_peft")  # fmt: skip
    add("--activation_budget", metavar="SIZE",
        help="the most memory for activations, such as 8GB, or auto; the rest is recomputed or offloaded")  # fmt: skip
    add("--eval_fraction", type=float, metavar="X", help="hold this share of the rows out (default: 0)")
    add("--split_seed", type=int, metavar="N", help="picks the held-out rows (default: --data_seed, or --seed)")
    add("--add_tokens", nargs="+", metavar="TOKEN",
        help="add these to the vocabulary if they are new; with --use_peft, train their rows too")  # fmt: skip
    add("--verbose", action="store_true", help="show the libraries' own progress bars and logs")
    add_column_flags(parser).add_argument("--accept_data_loss", action="store_true",
        help="train even if over 5%% of a source's rows are left out, or lose their answer")  # fmt: skip
    if method in (None, "sft", "dpo", "kto"):
        add("--no_turn_trees", action="store_true",
            help="train a conversation in one pass, as TRL does, even if its answers are served otherwise")  # fmt: skip
    if method in (None, "grpo"):
        add_tool_flags(parser)
    add("--help_all", action="store_true", help="list the trainer's flags too")
    return parser


def add_column_flags(parser: Parser) -> Any:
    """Add the flags that say how any method's data is read, and return their group."""
    group = add_data_flags(parser)
    add = group.add_argument
    add("--chosen_column", metavar="NAME", help="the better answer of a pair")
    add("--rejected_column", metavar="NAME", help="the worse answer")
    add("--label_column", metavar="NAME", help="a text's class, or whether an answer is good")
    add("--text_pair_column", metavar="NAME", help="the second text, for a classifier of pairs")
    add("--image_column", metavar="NAME", help="a row's pictures, as paths relative to the data file")
    add("--fetch_images", action="store_true", help="download the pictures that are given as URLs")
    add("--documents", action="store_true",
        help="a .txt file is one document, and not a row on each line")  # fmt: skip
    return group


def add_run_flags(parser: Parser) -> None:
    """Add the flags of `train`, which `plan` passes on."""
    add = parser.add_argument
    add("--eval_data", nargs="+", metavar="DATA", help="held-out data; each source is evaluated before and after")
    add("--metric", nargs="+", metavar="NAME",
        help="score the held-out rows before and after, as `trainboost evaluate` does")  # fmt: skip
    add("--early_stopping_patience", type=int, metavar="N",
        help="stop after N evaluations with no better held-out loss, and keep the best")  # fmt: skip
    add("--sample_prompt", metavar="TEXT", help="a prompt to answer before and after")
    add("--resume_from_checkpoint", nargs="?", const="true", metavar="DIR", help="(default: the last one in --output)")
    add("--overwrite", "--overwrite_output_dir", action="store_true", help="replace the run that --output holds")


def add_launch_flags(parser: Parser) -> None:
    add = parser.add_argument_group("several ranks").add_argument
    add("--nproc", "--nproc_per_node", type=int, metavar="N",
        help="ranks on this machine: one for each GPU, or a share of the CPU")  # fmt: skip
    add("--nnodes", type=int, metavar="N", help="machines, each running this command (default: 1)")
    add("--node_rank", type=int, metavar="N", help="this machine's number, from 0")
    add("--master_addr", metavar="HOST", help="the address of machine 0")
    add("--master_port", type=int, metavar="PORT", help="a free port on machine 0 (default: 29500)")


def read_flags(
    parser: Parser, argv: list[str], needs_data: bool = True, method: str | None = None
) -> tuple[dict[str, Any], list[str]]:
    """The settings from `--config` and from our own flags, and the flags that are left for TRL.

    `method` is that of a command which has only one.
    """
    namespace, rest = parser.parse_known_args(argv)
    given = vars(namespace)
    check_repeats(parser, argv)
    if given.get("help_all"):
        with importing():
            from trainboost_cli.job.arguments import trl_parser

        print(parser.format_help(), trl_parser(method or given.get("method", DEFAULT)).format_help(), sep="\n")
        parser.exit()
    settings = {**(_read_config(given.pop("config"), parser) if "config" in given else {}), **given}
    settings["method"] = named = settings.get("method") or method or DEFAULT
    if method and named != method:
        raise ConfigurationError(f"The --config file has 'method: {named}'. Run it with `trainboost {named}`.")
    for key in (key for key in TOOL_KEYS if named != "grpo" and (key in settings or f"--{key}" in rest)):
        raise ConfigurationError(
            f"Only `trainboost grpo` calls tools as it trains. Use that, or drop --{key}: "
            "the other methods learn from calls that are in the data."
        )
    _refuse_unknown(parser, rest, named)
    lacks_data = needs_data and not settings.get("dataset_name") and not settings.get("datasets")
    if (lacks_data or not settings.get("model_name_or_path")) and settings.keys() - given.keys() - {"method"}:
        with importing():
            from trainboost_cli.job.arguments import read_values  # an unknown key may be meant for it

        ours = [*(action.dest for action in parser._actions), "nproc", *PLACEMENT_KEYS]
        read_values({name: value for name, value in settings.items() if name not in ours} | {"method": named}, rest)
    if not settings.get("model_name_or_path"):
        parser.error("No model was named. Add --model, with a folder or a hub name")
    if lacks_data and settings.get("environment"):
        row = '{"prompt": [{"role": "user", "content": ""}]}'
        parser.error(f"No data was named. If `reset` writes the task, give --data a .jsonl file with lines of {row}")
    if lacks_data:
        parser.error("No data was named. Add --data, with a file or a hub name")
    if not isinstance(fraction := settings.get("eval_fraction", 0), int | float) or not 0 <= fraction < 1:
        parser.error("--eval_fraction must be at least 0 and below 1")
    patience = settings.get("early_stopping_patience")
    if patience is not None and not (isinstance(patience, int) and patience > 0):
        parser.error("--early_stopping_patience must be a whole number, and at least 1")
    if str(settings.get("accel") or "").lower() in ("none", "off", "false", "no"):
        settings["accel"] = "none"
    check_model_path(name := str(settings["model_name_or_path"]))
    settings["model_name_or_path"] = absolute_name(name)  # an adapter records it
    _check_sources(parser, settings)
    return settings, rest


def _check_sources(parser: Parser, settings: dict[str, Any]) -> None:
    for key, flag in (("dataset_name", "--data"), ("eval_data", "--eval_data")):
        names = listed(settings.get(key))
        if not all(name and isinstance(name, str) for name in names):
            parser.error(f"{flag} takes files, folders and hub names. Entries with a `path` go under `datasets`")
        if len({Path(name).resolve() for name in names}) < len(names):
            parser.error(f"{flag} names a source twice. Name it once; --data_weights repeats a source")
        for name in names:
            check_data_path(name)
        if len(names) == 1:  # as TRL's own files and flags have it
            settings[key] = names[0]
    count = len(listed(settings.get("dataset_name") or settings.get("datasets")))
    if weights := listed(settings.get("data_weights")):
        if count < 2 or len(weights) != count:
            parser.error(
                f"--data_weights takes a number for each of several sources, and has {len(weights)} for {count}"
            )
        if not all(isinstance(each, float) and 0 < each < math.inf for each in weights):
            parser.error("--data_weights must be numbers above 0. To leave a source out, drop it from --data")


def _refuse_unknown(parser: Parser, rest: list[str], method: str) -> None:
    """Before the libraries are imported. TRL's own parser has the last word on what passes here."""
    flags = [found[1] for word in rest if (found := re.fullmatch(r"(--[\w-]+)(=\S*)?", word))]
    if not flags or not (theirs := trainer_flags(method)):
        return
    known = {*theirs, *(f"no_{key}" for key in theirs)}
    if unknown := [flag for flag in dict.fromkeys(flags) if _key_of(flag) not in known]:
        ours = [_key_of(flag) for action in parser._actions for flag in action.option_strings]
        raise unknown_keys_error("among the flags", unknown, list(dict.fromkeys([*theirs, *ours])))


def _key_of(flag: str) -> str:
    return flag[2:].replace("-", "_")


def _read_config(path: str, parser: Parser) -> dict[str, Any]:
    """Any command takes a file for `train`, so the keys of `train` get their types too."""
    config: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    found = read_config(path)
    for key, value in found.items():
        name = ALIASES.get(key, key)
        if spellings.setdefault(name, key) != key:
            raise ConfigurationError(
                f"{path} sets both '{spellings[name]}' and '{key}', which mean the same. Keep one."
            )
        config[name] = value
    _translate_launcher_keys(config, path)
    train = job_parser("train", "")
    add_run_flags(train)
    add_launch_flags(train)
    config = typed(typed(config, train, may_be_boolean=("resume_from_checkpoint",)), parser)
    if "num_processes" in found and config["nproc"]:  # it counts the ranks of all machines
        config["nproc"] //= config.get("nnodes") or 1
    return config


def _translate_launcher_keys(config: dict[str, Any], path: str) -> None:
    config.pop("standalone", None)  # one machine always is
    if config.get("nproc") in ("auto", "gpu"):
        import torch

        config["nproc"] = max(1, torch.accelerator.device_count())
    if (narrow := config.pop("mixed_precision", None)) in ("bf16", "fp16"):
        config.setdefault(str(narrow), True)
    elif narrow not in (None, "no"):
        raise ConfigurationError(f"In {path}, mixed_precision is '{narrow}'. It must be one of no, bf16, fp16.")
    if config.pop("accelerate_config", None) not in (None, "single_gpu"):
        raise ConfigurationError(
            f"{path} sets 'accelerate_config', but trainboost starts its own ranks. "
            "Set 'nproc' in its place, and choose any sharding in 'accel'."
        )


def check_data_path(name: str) -> None:
    path = Path(name)
    if path.is_file() or (not path.exists() and (format_of(path) or name.startswith((".", "/", "~")))):
        check_file(path, takes_documents=True)
