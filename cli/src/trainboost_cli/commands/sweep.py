"""`trainboost sweep`."""

import argparse
import re
from typing import Any

from trainboost import read_yaml
from trainboost_cli.job.flags import add_run_flags, job_parser, read_flags
from trainboost_cli.job.yaml_values import listed, read_config
from trainboost_cli.run import launch
from trainboost_cli.sweep.space import read_space, with_values
from trainboost_kit.host.commands import importing

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def run(argv: list[str]) -> int:
    parser = job_parser(
        "sweep", "Try several settings of a job, and keep the best run. The same command goes on with it."
    )
    add_run_flags(parser)
    add = parser.add_argument_group("the sweep").add_argument
    add("--vary", nargs="*", action="append", metavar="NAME=VALUES",
        help="any flag, with a list (lora_r=8,16) or a range (lora_r=4..64, learning_rate=1e-5..1e-3:log)")  # fmt: skip
    add("--trials", type=int, metavar="N", help="the most settings to try (default: all of the lists, or 16 of ranges)")
    add("--time_limit", metavar="TIME", help="such as 90m or 2h; after it, a trial goes on only if none has finished")
    add("--prune", action=argparse.BooleanOptionalAction, help="stop losing trials early (default: on)")
    add("--no_prune", dest="prune", action="store_false", help=argparse.SUPPRESS)
    typed = vars(parser.parse_known_args(argv)[0])
    if typed.get("help_all"):
        read_flags(parser, argv)
    if [] in typed.get("vary", ()):
        parser.error("--vary takes a flag's name without its dashes, as in --vary learning_rate=1e-4,1e-3")
    in_file = listed(read_config(typed["config"]).get("vary")) if "config" in typed else []
    space = read_space([text for texts in typed.get("vary", [in_file]) for text in map(str, texts)])

    def flags_for(values: list[str]) -> tuple[dict[str, Any], list[str]]:
        return read_flags(parser, with_values(argv, space, values))

    settings, _ = flags_for([each.values[0] for each in space])
    trials, time_limit = settings.get("trials"), settings.get("time_limit")
    found = re.fullmatch(r"(\d*\.?\d+)([smhd]?)", str(time_limit))
    if not settings.get("output_dir"):
        parser.error("No folder was named. Add --output")
    if trials is not None and trials < 1:
        parser.error("--trials must be at least 1")
    if time_limit is not None and not found:
        parser.error(f"Can't read --time_limit {time_limit}. Write it as 45s, 90m or 2h")
    if (settings.get("nproc") or 1) > 1:
        parser.error("A sweep runs in one process. Drop nproc from the --config file")
    seconds = float(found[1]) * _SECONDS[found[2] or "s"] if found else None
    environment = read_yaml(typed["config"]).get("env") if "config" in typed else None

    with importing():
        from trainboost_cli.job.arguments import read_values
        from trainboost_cli.sweep.jobs import Jobs
        from trainboost_cli.sweep.search import Search

    def values_for(values: list[str]) -> dict[str, Any]:
        given, trl_flags = flags_for(values)
        launch.drop_settings(given)
        own = ("vary", "trials", "time_limit", "prune")
        return read_values({key: value for key, value in given.items() if key not in own}, trl_flags)

    Search(Jobs(space, values_for, environment), trials, seconds, settings.get("prune", True)).run()
    return 0
