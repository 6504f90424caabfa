"""Opens the models to compare, one at a time. Adapters of one base, and that base itself, share one load."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from trainboost import ConfigurationError
from trainboost_cli.evaluation.metrics import LANGUAGE_MODEL, kind_of
from trainboost_cli.job.adapter import is_adapter
from trainboost_cli.run.opening import default_plugins, load_saved, open_saved
from trainboost_kit.contracts.head import Model
from trainboost_kit.models.files import resolve_revision
from trainboost_kit.models.load_errors import explaining_load
from trainboost_kit.models.saved import SavedModel

_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")


class Candidate(NamedTuple):
    name: str
    saved: SavedModel
    prompted_as: SavedModel
    """The model whose record says how prompts are rendered. A base that wasn't named is asked as its adapter is."""

    @property
    def kind(self) -> str:
        return kind_of(self.saved.config.num_labels if self.saved.is_classifier else 0)


def open_models(flags: Mapping[str, Any]) -> tuple[list[Candidate], list[str]]:
    """The models, and notes on them. An adapter alone comes after its base."""
    models, notes, adapters = [], [], [name for name in flags["model"] if is_adapter(name)]
    for name in flags["model"]:
        # Beside an adapter, a full model ignores these flags. Otherwise they are an error.
        base_flags = (flags["base"], flags["as_is"]) if name in adapters or not adapters else ()
        saved = open_saved(name, flags["trust_remote_code"], *base_flags)
        models.append(Candidate(name, saved, saved))
    first, saved = models[0], models[0].saved
    if other := next((each for each in models if each.kind != first.kind), None):
        raise ConfigurationError(f"{first.name} is a {first.kind}, and {other.name} a {other.kind}. Score them apart.")
    if len(models) == 1 and saved.adapter and first.kind != LANGUAGE_MODEL:
        notes.append("Its base has no trained head, so there is nothing to compare it with.")
    elif len(models) == 1 and saved.adapter:
        models.insert(0, Candidate(saved.base, saved.without_adapter(), saved))
        if saved.record and saved.record.sections:
            notes.append("The base is quantised, as in training. For its weights as stored, name it in --model too.")
    return models, notes


def stamp(saved: SavedModel) -> list[Any]:
    """Changes whenever the model's or its base's files may have. It reads no weights."""
    found: list[Any] = [saved.is_packed]
    for name, revision in {saved.name: None, saved.base: saved.revision}.items():
        if not (path := Path(name)).exists():
            found.append(
                resolve_revision(name, revision=revision) if name == saved.base else saved.fingerprint().tensors
            )
            continue
        files = [path] if path.is_file() else sorted(each for each in path.iterdir() if each.suffix in _MODEL_SUFFIXES)
        found += [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files]
    return found


def load_each(
    models: Sequence[Candidate], flags: Mapping[str, Any], has_pictures: bool
) -> Iterator[tuple[Candidate, Model]]:
    """A model is good until the next is asked for. Let go of it by then, or two will be in memory."""
    groups: dict[object, list[Candidate]] = {}
    for each in models:
        is_alone = has_pictures or flags["memory_budget"] or each.saved.is_classifier or not each.saved.is_detachable
        groups.setdefault(each.name if is_alone else _base_of(each.saved), []).append(each)
    for group in groups.values():
        first = group[0].saved
        opened = first.without_adapter() if first.adapter and len(group) > 1 else first
        plugins = default_plugins(opened)
        model, _ = load_saved(opened, flags["dtype"], flags["memory_budget"], has_pictures, plugins)
        if opened.is_classifier:
            model.config.name_or_path = opened.name  # where a reward model's record is looked for
        generation_config = deepcopy(getattr(model, "generation_config", None))
        for each in group:
            if len(group) == 1 or not each.saved.adapter:
                yield each, model
                continue
            with explaining_load(each.name, base=each.saved.base):
                each.saved.prepare_base(model, each.saved.load_tokenizer())
                model = each.saved.adapt(model)
            plugins.augmentation(model)  # which patches the adapter's layers
            yield each, model
            model = model.unload()
            model.generation_config = deepcopy(generation_config)
        model = opened.whole = None
        del plugins
        gc.collect()


def _base_of(saved: SavedModel) -> tuple[Any, ...]:
    path = Path(saved.base)
    source = path.resolve() if path.exists() else (saved.base, resolve_revision(saved.base, revision=saved.revision))
    return source, saved.as_saved, saved.record and (str(saved.record.sections), saved.record.dtype)
