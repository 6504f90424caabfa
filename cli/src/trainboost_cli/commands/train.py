"""`trainboost train`, and the command of each method."""

from trainboost import ConfigurationError
from trainboost_cli.job.flags import add_launch_flags, add_run_flags, job_parser, read_flags
from trainboost_cli.methods import DEFAULT, SUMMARIES
from trainboost_cli.run import launch
from trainboost_kit.host.commands import importing


def run(argv: list[str], command: str = "train") -> int:
    method = DEFAULT if command == "train" else command
    summary = SUMMARIES[method]
    parser = job_parser(command, f"{summary[0].upper()}{summary[1:]}, under a stock trainer.", method)
    add_run_flags(parser)
    add_launch_flags(parser)
    settings, trl_flags = read_flags(parser, argv, method=method)
    if settings.get("memory_budget") is not None and settings.get("accel") == "none":
        raise ConfigurationError("--memory_budget needs a plugin, so it can't go with --accel none. Drop one.")
    if ranks := launch.take_settings(parser, settings):
        return launch.run_ranks(ranks, command, argv)

    with importing():
        from trainboost_cli.job.arguments import read_values
        from trainboost_cli.run.session import train

    train(read_values(settings, trl_flags))
    return 0
