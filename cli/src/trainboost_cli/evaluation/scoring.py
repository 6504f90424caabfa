"""Runs one loaded model over the rows. Each pass yields a row's results as soon as it has them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, tee
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trainboost import ConfigurationError
from trainboost_cli.credentials import hide_secrets
from trainboost_cli.evaluation import metrics as kinds
from trainboost_cli.evaluation.encoding import Encoder, Tokens
from trainboost_cli.evaluation.rewards import RewardFunctions, RewardModel, head_scores
from trainboost_cli.evaluation.rows import Row, Rows
from trainboost_cli.methods.classify import tokenize_texts
from trainboost_cli.run import answers
from trainboost_cli.run.episodes import Episode
from trainboost_kit.contracts.head import Model
from trainboost_kit.data.fields import Example
from trainboost_kit.data.row_keys import text_of
from trainboost_kit.data.turns import Turns, as_messages
from trainboost_kit.host.progress import track
from trainboost_kit.models.engine import Completion, engine_of
from trainboost_kit.models.generation import require_finite, stop_tokens

Results = Iterator[tuple[Row, Example]]
Pass = Callable[[Model, Iterable[Row]], Results]

_TAIL = 24  # tokens, which hold any text that stops an answer


class Scorer:
    def __init__(self, kind: str, metrics: Sequence[str], encoder: Encoder, rows: Rows) -> None:
        self.encoder, self._metrics, self._rows, self._kind = encoder, metrics, rows, kind
        self._rewards = RewardFunctions(metrics, rows, encoder.settings.toolbox)
        self.reward_model: RewardModel | None = None
        """Set it before the metric `reward` is scored."""
        self.passes: dict[str, Pass] = {"labels": self._classify}
        """By name. A later one's `answer` replaces an earlier one's."""
        if kind == kinds.REWARD_MODEL:
            self.passes = {"preference": self._rank}
        elif kind == kinds.LANGUAGE_MODEL:
            wanted = {"preference" if each in kinds.PAIRWISE else each for each in metrics}
            self.passes = {
                name: partial(self._likelihoods, name) for name in ("loss", "preference", "choice") if name in wanted
            }
            if any(map(kinds.is_written, metrics)):
                self.passes["answers"] = self._play if encoder.agent else self._answer

    def check(self, name: str, labels: Sequence[str]) -> None:
        """Raise for a row that this model can't be scored on. It needs no weights."""
        if self._kind == kinds.CLASSIFIER:
            if row := next((row for row in self._rows if row.reference not in labels), None):
                raise ConfigurationError(
                    f"{row.place} has the label {row.reference!r:.40}, and {name} knows only {', '.join(labels):.200}. "
                    "Correct it, or name the labels' column with --label_column."
                )
            return
        encoder, is_first, toolbox = self.encoder, True, self.encoder.settings.toolbox
        if kinds.ENVIRONMENT_REWARD in self._metrics and not kinds.has_own_reward(toolbox):
            raise ConfigurationError("--metric get_reward needs an --environment that has this method. Drop it.")
        if toolbox and self._rows.has_pictures:
            raise ConfigurationError("Rows with pictures can't be scored with tools. Score them without.")
        for row in track(self._rows, "Checking rows"):
            try:
                example = encoder.render(row)
                needed = [len(each.ids) for name in self.passes for group in self._groups(name, row) for each in group]
                is_asked = "answers" in self.passes and "prompt" in example
                needed += [len(encoder.prompt(example).ids) + 1] if is_asked else []
            except Exception as error:  # a template is a program, and may raise anything
                cause = " ".join(str(error).split())
                raise ConfigurationError(f"{name} can't render {row.place}: {cause}. Change or remove it.") from error
            if self._kind == kinds.LANGUAGE_MODEL and encoder.positions and max(needed, default=0) > encoder.positions:
                cure = "Lower --shots, or shorten it." if encoder.settings.shots else "Shorten it."
                raise ConfigurationError(
                    f"{row.place} needs {max(needed):,} positions, and {name} has {encoder.positions:,}. {cure}"
                )
            if is_asked and is_first:
                trial = encoder.agent and self._begin(row)
                self._rewards.try_out(
                    row, trial.example if trial else example, encoder.tokenizer, trial and trial.environment
                )
                is_first = False

    def _groups(self, metric: str, row: Row) -> list[list[Tokens]]:
        """The sequences to score. Those of a group begin alike, and a group with no token to score is left out."""
        if metric == "answers" or not kinds.applies(metric, row):
            return []
        encoder, example = self.encoder, self.encoder.render(row)
        if metric != "loss":
            found = encoder.pair(example) if metric == "preference" else encoder.options(example, row.options)
            has_start = not found or found[0].is_scored[0]  # a pair may share no token
            return [[each] for each in found] if has_start else [found]
        limit = min(filter(None, (encoder.settings.max_length or encoder.context, encoder.positions)), default=None)
        # The mask keeps its length, which shows that the row was shortened.
        cut = (each if each.inputs else each._replace(ids=each.ids[:limit]) for each in encoder.trained(example))
        return [[each] for each in cut if any(each.is_scored[1 : len(each.ids)])]

    def _likelihoods(self, metric: str, model: Model, rows: Iterable[Row]) -> Results:
        """The metrics that come from the log-probabilities of given texts."""
        ahead, behind = tee((row, self._groups(metric, row)) for row in rows)
        groups = chain.from_iterable(groups for _, groups in ahead)
        if self._rows.has_pictures:
            found: Iterator[list[Tensor]] = ([_stock_log_probs(model, each) for each in group] for group in groups)
        else:
            found = engine_of(model).score(map(_as_request, groups))
        for row, own in behind:
            scored = [_scored(*each) for group in own for each in zip(group, next(found), strict=True)]
            sums, count = [each.double().sum().item() for each in scored], sum(map(len, scored))
            if metric == "loss":
                is_short = any(len(each.ids) < len(each.is_scored) for (each,) in own)
                is_short |= not own and kinds.applies(metric, row)  # its whole answer was cut off
                yield row, {"loss": -sum(sums) / count if count else None, "tokens": count, "is_shortened": is_short}
            elif own and metric == "choice":
                answer = row.options[sums.index(max(sums))]
                yield row, {"answer": answer, "choice": float(answer == row.reference)}
            else:
                yield row, _preference(row, *sums) if own else {}

    def _answer(self, model: Model, rows: Iterable[Row]) -> Results:
        encoder, settings, running = self.encoder, self.encoder.settings, dict[int, tuple[Row, Example, list[str]]]()
        decode = partial(answers.decode, encoder.tokenizer)

        def prompts() -> Iterator[Tokens]:
            for index, row in enumerate(row for row in rows if "prompt" in row.example):
                example = encoder.render(row)
                running[index] = row, example, encoder.stops(row, example)
                yield encoder.prompt(example)

        def should_stop(index: int, tokens: list[int]) -> bool:
            _, example, stops = running[index]
            end_of_turn = encoder.end_of_turn if isinstance(example["prompt"], list) else None
            if tokens[-1] in (end_of_turn, encoder.tokenizer.eos_token_id):
                return True
            tail = decode(tokens[-_TAIL:]) if stops else ""
            return any(each in tail for each in stops) and _cut_at(stops, text := decode(tokens)) != text

        completions: Iterator[Completion]
        if self._rows.has_pictures:
            completions = (_stock_answer(model, *each, settings.max_new_tokens) for each in enumerate(prompts()))
        else:
            ids = (each.ids for each in prompts())
            completions = engine_of(model).generate(ids, settings.max_new_tokens, settings.batch_size, stop=should_stop)
        for index, tokens, is_cut in completions:
            row, example, stops = running.pop(index)
            text = _cut_at(stops, whole := decode(tokens))
            tokens = tokens if text == whole else encoder.tokenizer(text, add_special_tokens=False)["input_ids"]
            completion = text if isinstance(example["prompt"], str) else as_messages(text, "assistant")
            yield row, self._judge(row, example, text, tokens, completion) | {"is_cut": is_cut}

    def _play(self, model: Model, rows: Iterable[Row]) -> Results:
        assert self.encoder.agent
        begun = ((row, self._begin(row)) for row in rows if "prompt" in row.example)
        for row, each in self.encoder.agent.play(model, begun, self.encoder.settings.batch_size):
            result = self._judge(row, each.example, each.answer, each.tokens, each.messages, each.environment)
            result |= {"is_cut": each.is_cut, "is_out_of_turns": each.is_out_of_turns}
            result |= {} if each.environment is None else {"task": hide_secrets(text_of(each.example["prompt"][-1:]))}
            yield row, result | {"episode": [*map(_without_secrets, each.messages)]}

    def _begin(self, row: Row) -> Episode:
        encoder = self.encoder
        assert encoder.agent
        return encoder.agent.begin(encoder.render(row), encoder.settings.max_new_tokens, self._rewards.columns(row))

    def _judge(
        self, row: Row, example: Example, answer: str, ids: list[int], completion: Turns, environment: Any = None
    ) -> Example:
        """Rewards get the whole `completion`, and the other metrics its final `answer`."""
        result = {"answer": answer, **self._rewards(row, example, self.encoder.tokenizer, completion, ids, environment)}
        for metric in ("exact", "number"):
            result[metric] = kinds.judge(metric, answer, row.reference or "") if kinds.applies(metric, row) else None
        return result | ({"reward": self.reward_model(example, completion)} if self.reward_model else {})

    def _classify(self, model: Model, rows: Iterable[Row]) -> Results:
        encoder, config, rows = self.encoder, model.config, iter(rows)
        # A decoder finds each row's end by the padding token.
        size = 1 if config.get_text_config().pad_token_id is None else encoder.settings.batch_size
        while batch := list(islice(rows, size)):
            names = [name for name in ("text", "text_pair") if any(name in row.example for row in batch)]
            texts = {name: [row.example.get(name, "") for row in batch] for name in names}
            found = tokenize_texts(texts, encoder.tokenizer, encoder.settings.max_length or encoder.context)
            for row, logits in zip(batch, head_scores(model, found), strict=True):
                answer, loss = config.id2label[int(logits.argmax())], -logits.log_softmax(-1)
                result = {"answer": answer, "reference": row.reference, "accuracy": float(answer == row.reference)}
                yield row, result | {"loss": loss[[*config.id2label.values()].index(row.reference)].item()}

    def _rank(self, model: Model, rows: Iterable[Row]) -> Results:
        reward = RewardModel(model, self.encoder.tokenizer)
        for row in rows:
            example = self.encoder.render(row)
            yield row, _preference(row, reward(example, example["chosen"]), reward(example, example["rejected"]))


def _preference(row: Row, chosen: float, rejected: float) -> Example:
    answer, is_right = text_of(row.example["chosen" if chosen > rejected else "rejected"]), float(chosen > rejected)
    return {"answer": answer, "preference": is_right, "accuracy": is_right, "margin": chosen - rejected}


def _scored(tokens: Tokens, log_probs: Tensor) -> Tensor:
    """Those that count, of the last tokens' log-probabilities."""
    end = len(tokens.ids)
    return log_probs[torch.tensor(tokens.is_scored[end - len(log_probs) : end], dtype=torch.bool)]


def _without_secrets(message: Example) -> Example:
    """A tool's error may quote a URL with its key."""
    return message | {"content": hide_secrets(message["content"])} if message["role"] == "tool" else message


def _cut_at(stops: Sequence[str], text: str) -> str:
    start = len(text) - len(text.lstrip())
    return text[: min((at for each in stops if (at := text.find(each, start)) >= 0), default=None)]


def _as_request(group: list[Tokens]) -> tuple[list[int], list[list[int]]]:
    start = max(1, min([*each.is_scored, True].index(True) for each in group))
    return group[0].ids[:start], [each.ids[start:] for each in group]


def _on_device(model: Model, tokens: Tokens) -> Any:
    ids = torch.tensor([tokens.ids], device=model.device)
    plain = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return tokens.inputs.to(model.device, dtype=model.dtype) if tokens.inputs else plain


@torch.no_grad()
def _stock_log_probs(model: Model, tokens: Tokens) -> Tensor:
    """An engine takes no pictures."""
    start = max(1, tokens.is_scored.index(True))
    logits = require_finite(model.eval()(**_on_device(model, tokens)).logits[0, start - 1 : -1]).float().cpu()
    return -cross_entropy(logits, torch.tensor(tokens.ids[start:]), reduction="none")


def _stock_answer(model: Model, index: int, prompt: Tokens, limit: int) -> Completion:
    found = model.eval().generate(**_on_device(model, prompt), max_new_tokens=limit, do_sample=False, use_cache=True)
    tokens = found[0, len(prompt.ids) :].tolist()
    return Completion(index, tokens, tokens[-1] not in stop_tokens(model.generation_config))
