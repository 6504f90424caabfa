"""One run of `evaluate`, from the checks to the files. Whatever can be checked without weights is checked first."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

from trainboost import ConfigurationError
from trainboost_cli.evaluation import metrics, overlap, store
from trainboost_cli.evaluation.encoding import Encoder, Settings
from trainboost_cli.evaluation.models import Candidate, load_each, open_models, stamp
from trainboost_cli.evaluation.results import Results, TrainedKeys
from trainboost_cli.evaluation.rewards import RewardModel
from trainboost_cli.evaluation.rows import Rows, find_reader, read_shots
from trainboost_cli.evaluation.scoring import Scorer
from trainboost_cli.job.sources import Source, choose_split, find_source, find_splits
from trainboost_cli.machine import pick_device
from trainboost_cli.methods import reward_functions
from trainboost_cli.run.opening import load_saved, missing_tools, open_saved, open_toolbox, with_template
from trainboost_cli.terminal import printable, show_library_bars
from trainboost_kit.contracts.head import Model
from trainboost_kit.data.documents import WINDOW, Windows
from trainboost_kit.data.examples import Reader
from trainboost_kit.data.pictures import Pictures
from trainboost_kit.data.row_keys import key_of
from trainboost_kit.data.tasks import Task
from trainboost_kit.host.progress import track
from trainboost_kit.models.classifiers import labels_of
from trainboost_kit.models.files import context_length
from trainboost_kit.models.load_errors import explaining_load
from trainboost_kit.models.templates import read_default_kwargs

# With the models, the data and the metrics, these decide the results.
_DECIDING_FLAGS = ["max_new_tokens", "system", "max_length", "assistant_only_loss", "chat_template_kwargs", "dtype"]
_DECIDING_FLAGS += ["tool_timeout", "max_tool_calling_iterations"]


class Evaluation:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        show_library_bars(False)
        self._models, self._notes = open_models(flags)
        self._flags, self._kind = flags, self._models[0].kind
        self._metrics = list(dict.fromkeys(flags["metric"] + (["reward"] if flags["reward_model"] else [])))
        metrics.check_names(self._metrics, self._kind)
        for name in ("shots", "system", "tools", "environment"):
            if flags[name] and self._kind != metrics.LANGUAGE_MODEL:
                raise ConfigurationError(f"A {self._kind} takes no --{name}. Drop it.")
        self._reward_model = flags["reward_model"] and open_saved(flags["reward_model"], flags["trust_remote_code"])
        if self._reward_model and not (self._reward_model.is_classifier and self._reward_model.config.num_labels == 1):
            raise ConfigurationError(f"{flags['reward_model']} is no reward model. Train one with `trainboost reward`.")
        self._toolbox, self._tokenizers = open_toolbox(flags), {}
        if metrics.has_own_reward(self._toolbox) and metrics.ENVIRONMENT_REWARD not in self._metrics:
            self._metrics.append(metrics.ENVIRONMENT_REWARD)
        for each in self._models:
            self._notes += missing_tools(each.saved, self._toolbox)
            with explaining_load(each.name, base=each.saved.base):
                self._tokenizers[each.name] = with_template(each.saved.load_tokenizer(), flags["chat_template_path"])
        self._read_rows()
        self._scorers = {each.name: self._scorer(each) for each in self._models}
        self._trained = self._trained_keys()

    def _open(self, name: str, is_training_data: bool = False) -> tuple[Source, Reader]:
        flags, saved = self._flags, self._models[0].saved
        config, tokenizer = saved.config.get_text_config(), self._tokenizers[self._models[0].name]
        takes_pictures = all(getattr(each.saved.config, "vision_config", None) for each in self._models)
        settings: dict[str, Any] = {
            "vocabulary": max(getattr(config, "vocab_size", 0), len(tokenizer)),
            "windows": Windows(tokenizer, flags["max_length"] or min(WINDOW, context_length(config) or WINDOW)),
        }
        if takes_pictures and self._kind == metrics.LANGUAGE_MODEL:
            token = str(getattr(tokenizer, "image_token", None) or Pictures.token)
            folder = Path(datasets.config.HF_DATASETS_CACHE, "trainboost", "pictures")
            settings["pictures"] = Pictures(folder, token, flags["image_column"], flags["fetch_images"])

        def make(task: Task) -> Reader:
            return replace(Reader.from_flags(flags, task), **settings)

        plain = Reader(whole_files=flags["documents"], task=metrics.TASKS[self._kind][0])
        if is_training_data:
            splits = find_splits(name, plain, flags["dataset_config"])
            source = choose_split(splits, "train", name, "Name one of its files.")
        else:
            source = find_source(name, plain, flags["dataset_split"], flags["dataset_config"])
        return source, find_reader([source], make, metrics.TASKS[self._kind])

    def _read_rows(self) -> None:
        flags = {**self._flags, "reads_options": "choice" in (self._metrics or ["choice"])}
        source, reader = self._open(flags["data"])
        shown = self._open(flags["shots_data"], is_training_data=True) if flags["shots_data"] else (source, reader)
        self._shots = read_shots(*shown, flags, flags["shots"]) if flags["shots"] else []
        shot_keys = {key_of(each.example) for each in self._shots}
        self._rows = rows = Rows(
            [source], reader, flags, lambda row: key_of(row.example) not in shot_keys, flags["limit"]
        )
        if not len(rows):
            raise ConfigurationError(f"{source.name} has no row to score. {' '.join(rows.notes[1:]) or 'Add some.'}")
        self._notes += rows.notes
        if rows.skipped:
            self._notes.append(f"Rows that are among the worked examples aren't scored: {rows.skipped:,}.")
        if not self._metrics:
            self._metrics, reason = metrics.pick(self._kind, rows, bool(self._toolbox))
            self._notes.append(f"No --metric was named, so it scores {' and '.join(self._metrics)}: {reason}.")
        metrics.check_rows(self._metrics, self._kind, rows)
        first, *others = self._tokenizers.values()
        if "input_ids" in next(iter(rows)).example and any(first.get_vocab() != each.get_vocab() for each in others):
            raise ConfigurationError(
                "These rows are tokens, and the models have different tokenizers. Score them apart."
            )

    def _scorer(self, model: Candidate) -> Scorer:
        flags, saved, tokenizer = self._flags, model.saved, self._tokenizers[model.name]
        template, given = self._tokenizers[model.prompted_as.name].chat_template, flags["chat_template_path"]
        if self._toolbox and model.prompted_as is not saved:  # its own template may have no tools
            tokenizer.chat_template = template
            self._notes.append("The base gets the tools too, in the adapter's chat template.")
        kwargs = (read_default_kwargs(template) if isinstance(template, str) else {}) | flags["chat_template_kwargs"]
        settings = Settings(**{name: flags[name] for name in Settings._fields if name in flags})
        settings = settings._replace(shots=self._shots, template_kwargs=kwargs, toolbox=self._toolbox)
        with explaining_load(model.name, base=saved.base):
            processor = with_template(saved.load_processor(), given) if self._rows.has_pictures else tokenizer
        try:
            form = "chat" if given else model.prompted_as.training.prompt_form
            encoder = Encoder(processor, saved.config, form, settings)
        except ConfigurationError as error:
            raise ConfigurationError(f"{model.name}: {error}") from None
        scorer = Scorer(self._kind, self._metrics, encoder, self._rows)
        scorer.check(model.name, labels_of(saved.config) if saved.is_classifier else ())
        return scorer

    def _trained_keys(self) -> TrainedKeys:
        """The model that the others are compared with is left out, unless it shows that it was tuned."""
        first, *others = self._models
        is_tuned = first.saved.adapter or first.saved.training.base or not others
        tuned = [each.name for each in (self._models if is_tuned else others)]
        if not self._flags["train_data"]:
            return {name: overlap.recorded_keys(name) for name in tuned}
        opened = (self._open(name, is_training_data=True) for name in self._flags["train_data"])
        keys = overlap.keys_of(each for source, reader in opened for each in source.examples(reader))
        return dict.fromkeys(tuned, keys if len(keys) else None)

    def _facts(self) -> dict[str, Any]:
        flags, toolbox, functions = self._flags, self._toolbox, [*filter(metrics.is_function, self._metrics)]
        facts = {
            "the models": [(each.name, stamp(each.saved)) for each in self._models],
            "the rows": self._rows.digest,
            "the worked examples": [each.example for each in self._shots],
            "the metrics": self._metrics,
            "the rewards": [reward_functions.digest_files(functions), self._reward_model and stamp(self._reward_model)],
            "the device": pick_device(),
            "the tools": toolbox and [toolbox.names, toolbox.schemas, reward_functions.digest_files(toolbox.names)],
            "the chat template": flags["chat_template_path"] and self._tokenizers[self._models[0].name].chat_template,
        }
        return facts | {f"--{name}": flags[name] for name in _DECIDING_FLAGS}

    def run(self) -> None:
        flags, rows, folder = self._flags, self._rows, Path(self._flags["output"])
        with store.open_store(folder, self._facts(), flags["overwrite"]) as saved:
            print(printable("\n".join([f"Scoring {len(rows):,} rows of {rows.name}.", *self._notes])), flush=True)
            counts = {name: [saved.count(name, each) for each in own.passes] for name, own in self._scorers.items()}
            left = [each for each in self._models if min(counts[each.name]) < len(rows)]
            if any(map(any, counts.values())):
                print(printable(f"It goes on from the results in {folder}." if left else f"{folder} has every result."))
            if left and self._reward_model:
                judge, tokenizer = load_saved(self._reward_model, flags["dtype"])
                judge.config.name_or_path = self._reward_model.name  # where its record is looked for
                for scorer in self._scorers.values():
                    scorer.reward_model = RewardModel(judge, tokenizer)
            try:
                for each, model in load_each(left, flags, rows.has_pictures):
                    self._score(each.name, model, saved)
                    del model
            except KeyboardInterrupt as stop:
                stop.args = (f"{str(stop) or 'interrupted'}. Run the same command again to go on from here.",)
                raise
            results = Results(saved, [*self._scorers], self._metrics, rows, self._trained)
            results.write(folder, self._notes)
        print(printable(f"\n{results}\n\nAnswers side by side: {folder / store.PAGE}"))

    def _score(self, name: str, model: Model, saved: store.Store) -> None:
        for title, run in self._scorers[name].passes.items():
            left = run(model, (row for row in self._rows if title not in saved.get(name, row.at)))
            count = len(self._rows) - saved.count(name, title)
            for row, result in track(left, f"Scoring {printable(Path(name).name)} ({title})", count):
                saved.add(name, row.at, title, result)
