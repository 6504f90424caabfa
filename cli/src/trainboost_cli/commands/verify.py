"""`trainboost verify`."""

from trainboost_cli.job.flags import job_parser, read_flags
from trainboost_cli.run import launch
from trainboost_kit.host.commands import importing


def run(argv: list[str]) -> int:
    parser = job_parser("verify", "Run stock and accelerated on the same batches, and compare loss and every gradient.")
    parser.add_argument(
        "--batches",
        type=int,
        metavar="N",
        help="batches to accumulate (default: 2, or a step's for a method that generates)",
    )
    settings, trl_flags = read_flags(parser, argv)
    launch.drop_settings(settings)
    batches = settings.pop("batches", None)
    if batches is not None and (not isinstance(batches, int) or batches < 1):
        parser.error("--batches must be at least 1")
    if settings.get("accel") == "none":
        parser.error("With --accel none there is nothing to verify")

    with importing():
        from trainboost_cli.job.arguments import read_values
        from trainboost_cli.run.comparison import compare

    return 0 if compare(read_values(settings, trl_flags), batches) else 1
