"""Reads the sources of a split so that their rows have one form, whatever their shapes."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import datasets
import numpy

from trainboost import ConfigurationError
from trainboost_cli.job import pictures
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.message_masks import mask_context_messages
from trainboost_cli.job.reading import KEY, NUMBER, ORIGIN, PLACE, SOURCE, Form, SourceReader, SourceRows, checked
from trainboost_cli.job.rendering import turns_of
from trainboost_cli.job.sources import Source
from trainboost_cli.job.turn_trees import TurnTrees, uses_trees
from trainboost_cli.methods.trees import TREES
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import WEIGHT_KEY

_TOKENS = ("input_ids", "labels")
_TEXT, _NUMBERS = datasets.Value("string"), datasets.List(datasets.Value("int32"))
# Marker columns, by which the trainer and the run's record see a chat format. Beside tokens they aren't trained.
_CHAT = {"messages": [{"role": "user", "content": ""}], "tools": None}
_FEATURES = {
    **dict.fromkeys(_TOKENS, _NUMBERS),
    **dict.fromkeys((PLACE, SOURCE, "prompt", "tools"), _TEXT),
    **dict.fromkeys((NUMBER, KEY), datasets.Value("int64")),
    TREES: datasets.Value("bool"),
    "messages": datasets.List({"role": _TEXT, "content": _TEXT}),
}


def read_sources(job: Job, reading: SourceReader, sources: list[Source], processor: Any) -> list[SourceRows]:
    found = [reading.read(source) for source in sources]
    job.has_pictures |= any(each.has_pictures for each in found)
    forms = _forms(found)
    fields = tuple(sorted({name for form in forms for name in form}))
    if "tools" in fields and not reading.template:
        raise ConfigurationError(
            f"The data holds conversations, but {job.model.model_name_or_path} has no chat template. "
            "Use an instruct model, or add --chat_template_path qwen3."
        )
    has_weights = any(each.has_weights for each in found) and job.method.is_supervised
    trees = TurnTrees.of(job, processor) if uses_trees(job) and "tools" in fields and not job.has_pictures else None
    if len(forms) > 1 and job.method.is_supervised and not job.has_pictures and "seq_lengths" not in fields:
        markers = _CHAT if "tools" in fields else {"prompt": ""} if "prompt" in fields else {}
        by_form = [
            [each if form == each.forms[0] else reading.read(source, form) for form in each.forms]
            for source, each in zip(sources, found, strict=True)
        ]
        if trees and not any(trees.any_in(each.rows) for each in chain(*by_form)):
            trees = None
        tokenize = partial(_tokenize_by_form, job, processor, trees, markers | ({TREES: True} if trees else {}))
        return [replace(each[0], rows=tokenize(source, each)) for source, each in zip(sources, by_form, strict=True)]
    if job.has_pictures and (raw := [each.name for each in sources if each.has_documents]):
        raise ConfigurationError(f"The documents of {raw[0]} can't be mixed with pictures. Train them in turn.")
    if len(forms) > 1:
        wider = replace(reading, reader=replace(reading.reader, fields=fields))
        if len(left := _forms(found := [wider.read(source) for source in sources])) > 1:
            raise ConfigurationError(
                f"Some rows have {', '.join(left[0])}, and others {', '.join(left[1])}, which this job can't train on "
                "together. Give them one shape."
            )
        found = [replace(each, notes=each.notes + _conversion_notes(forms, left[0])) for each in found]
    if has_weights and job.has_pictures and (job.data_rules > 1 or not sources[0].is_stream):
        return [replace(each, rows=checked(each.rows, _refuse_weights)) for each in found]
    if trees and not any(trees.any_in(each.rows) for each in found):
        trees = None
    if trees or (has_weights and reading.template and not job.has_pictures):
        return [replace(each, rows=_tokenized(job, processor, trees, each.rows, has_weights)) for each in found]
    return found


def is_plain_text(form: Form) -> bool:
    """Whether every token is trained, so that a row can be split anywhere."""
    return set(form) - {"images"} in ({"text"}, {"input_ids"})


def _refuse_weights(row: Example, place: str) -> None:
    if any(WEIGHT_KEY in each for each in turns_of(row)):
        raise ConfigurationError(
            f"The data has pictures, and messages of weight 0, which TRL can't mask there. The first is in {place}. "
            "Remove those messages, or put them in a `prompt`."
        )


def _forms(found: list[SourceRows]) -> list[Form]:
    return [list(form) for form in dict.fromkeys(tuple(form) for each in found for form in each.forms)]


def _conversion_notes(forms: list[Form], common: Form) -> list[str]:
    notes = {
        "Since some rows are conversations, plain text gets the chat template too.": "tools" in common
        and any("tools" not in form for form in forms),
        "Since some rows are whole conversations, questions are trained too, unless you add --assistant_only_loss.": (
            "messages" in common
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _tokenized(job: Job, processor: Any, trees: TurnTrees | None, rows: Any, has_weights: bool) -> Any:
    rows = job.method.tokenize(pictures.for_trainer(job, rows), processor, job.args)
    if has_weights:
        template = job.method.template(processor, job.args)
        rows = rows.map(mask_context_messages, fn_kwargs={"processor": processor, "template": template})
    return trees.grow(rows) if trees else rows


def _tokenize_by_form(
    job: Job, processor: Any, trees: TurnTrees | None, markers: Example, source: Source, by_form: list[SourceRows]
) -> Any:
    """Give each row the tokens and labels that it would have in a data set of its own form. The order is kept."""
    kept, parts = [*_TOKENS, *ORIGIN], []
    features = datasets.Features({name: _FEATURES[name] for name in (*kept, *markers)})
    for form, found in zip(by_form[0].forms, by_form, strict=True):
        is_chat = "tools" in form
        rows = _tokenized(job, processor, trees if is_chat else None, found.rows, found.has_weights and is_chat)
        options = {
            "markers": markers,
            "block": job.args.max_length if job.splits_text and is_plain_text(form) else None,
        }
        parts.append(rows.select_columns(kept).map(_in_blocks, batched=True, fn_kwargs=options, features=features))
    rows = datasets.concatenate_datasets(parts)
    return rows if source.is_stream or len(parts) == 1 else rows.select(numpy.argsort(rows.data[NUMBER], kind="stable"))


def _in_blocks(batch: Example, markers: Example, block: int | None) -> Example:
    """Split rows every `block` tokens. TRL's packing splits all long rows or none, but only plain text may be split."""
    lengths = [max(1, len(ids)) for ids in batch["input_ids"]]
    pieces = [
        (at, slice(start, start + (block or n))) for at, n in enumerate(lengths) for start in range(0, n, block or n)
    ]
    tokens = {name: [batch[name][at][piece] for at, piece in pieces] for name in _TOKENS}
    places = {name: [batch[name][at] for at, _ in pieces] for name in ORIGIN}
    return tokens | places | {name: [value] * len(pieces) for name, value in markers.items()}
