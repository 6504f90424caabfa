"""`trainboost evaluate`."""

from trainboost_cli.job.flags import add_column_flags, check_data_path
from trainboost_cli.run.opening import add_opening_flags
from trainboost_kit.host.commands import Parser, importing
from trainboost_kit.models.load_errors import check_model_path


def run(argv: list[str]) -> int:
    parser = Parser("evaluate", "Score models or adapters on your data, and say whether they differ.")
    add = parser.add_argument
    add("--model", required=True, nargs="+", metavar="NAME",
        help="models or adapters; each is compared with the first, and an adapter alone with its base")  # fmt: skip
    add("--data", required=True, metavar="DATA", help="any file, folder or hub name that training reads")
    add("--metric", nargs="+", default=[], metavar="NAME",
        help="loss, exact, number, choice, preference, margin, accuracy, f1, or a reward such as file.py:function "
        "(default: what suits the data)")  # fmt: skip
    add("--reward_model", "--reward_model_name_or_path", metavar="NAME", help="scores each answer, as `reward`")
    add("--output", default="evaluation", metavar="DIR", help="where the results go (default: evaluation)")
    add("--overwrite", action="store_true", help="replace another evaluation that --output holds")
    add("--limit", type=int, metavar="N", help="score only the first N rows")
    add("--shots", type=int, default=0, metavar="N", help="worked examples, which go before each prompt")
    add("--shots_data", metavar="DATA", help="its first rows are the worked examples (default: those of --data)")
    add("--train_data", nargs="+", metavar="DATA", help="count the rows that are also here (default: as recorded)")
    add("--system", metavar="TEXT", help="a system message, for rows that have none")
    add("--max_new_tokens", type=int, default=256, metavar="N", help="the longest answer (default: 256)")
    add("--batch_size", type=int, default=32, metavar="N", help="rows that share each pass (default: 32)")
    add("--max_length", type=int, metavar="N", help="cut rows for the loss, as in training (default: the context)")
    add("--assistant_only_loss", action="store_true", help="a conversation's loss counts only its answers")
    add_opening_flags(parser)
    add = add_column_flags(parser).add_argument
    add("--choices_column", nargs="+", metavar="NAME", help="a list of options, or a column for each")
    add("--answer_format", choices=["text", "letter", "index", "position"],
        help="how the right option is written; an index counts from 0, and a position from 1")  # fmt: skip
    add("--dataset_split", metavar="NAME", help="of a folder or a hub data set (default: test, if it has one)")
    flags = parser.parse_args(argv)
    for name in ("limit", "max_new_tokens", "batch_size", "max_length"):
        if getattr(flags, name) is not None and getattr(flags, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if flags.shots < bool(flags.shots_data):
        parser.error("--shots must be at least 1 with --shots_data, and never below 0")
    if flags.completion_column and not (flags.prompt_column or flags.label_column):
        parser.error("--prompt_column and --completion_column go together. Add the other")
    if len(set(flags.model)) < len(flags.model):
        parser.error("--model names a model twice. Name each once")
    if "reward" in flags.metric and not flags.reward_model:
        parser.error("--metric reward needs --reward_model. Name a reward function as --metric file.py:function")
    for name in filter(None, (*flags.model, flags.base, flags.reward_model)):
        check_model_path(name)
    for name in filter(None, (flags.data, flags.shots_data, *(flags.train_data or ()))):
        check_data_path(name)

    with importing():
        from trainboost_cli.evaluation.session import Evaluation

    Evaluation(vars(flags)).run()
    return 0
