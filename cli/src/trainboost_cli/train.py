"""`trainboost train`."""

from trainboost import ConfigurationError
from trainboost_cli import launch
from trainboost_cli.flags import job_parser, read_flags


def run(argv: list[str]) -> int:
    parser = job_parser("train", "Fine-tune a model with TRL's SFTTrainer and trainboost's plugins.")
    add = parser.add_argument
    add("--eval_data", metavar="DATA", help="held-out data; its loss is shown before and after")
    add("--sample_prompt", metavar="TEXT", help="a prompt to answer before and after")
    add("--resume_from_checkpoint", nargs="?", const="true", metavar="DIR", help="(default: the last one in --output)")
    add("--overwrite", "--overwrite_output_dir", action="store_true", help="replace the run that --output holds")
    launch.add_flags(parser)
    settings, trl_flags = read_flags(parser, argv)
    if settings.get("memory_budget") is not None and settings.get("accel") == "none":
        raise ConfigurationError("--memory_budget needs a plugin, so it can't go with --accel none. Drop one.")
    if ranks := launch.take_settings(parser, settings):
        return launch.run_ranks(ranks, argv)

    from trainboost_cli.job import read_values
    from trainboost_cli.training import train

    train(read_values(settings, trl_flags))
    return 0
