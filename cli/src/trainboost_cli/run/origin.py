"""Records and checks what a run starts from: fingerprints of its base and other models, and a hub model's commit."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import Job
from trainboost_cli.job.loading import Inputs
from trainboost_kit.models.files import resolve_revision
from trainboost_kit.models.fingerprint import Fingerprint
from trainboost_kit.models.training_record import TrainingRecord
from trainboost_kit.models.weights_files import CheckpointError


def record_origin(record: TrainingRecord, job: Job, inputs: Inputs) -> None:
    """Fill in `record`. Call it once the models are loaded."""
    base, others = job.model.model_name_or_path, {"the adapter that the run began from": job.adapter}
    for key, (saved, _) in job.other_models.items():
        others["the reward model" if saved.is_classifier else f"the teacher {key or ''}".strip()] = saved
    record.config_changes, record.revision = dict(inputs.config_changes), resolve_revision(base, **inputs.source)
    with suppress(CheckpointError):  # --model_init_kwargs may name weights in another format
        record.base = Fingerprint.of_model(base, **{**inputs.source, "revision": record.revision})
    with suppress(CheckpointError):
        record.other_models = {role: saved.fingerprint() for role, saved in others.items() if saved}
    record.tools = [each["function"]["name"] for each in job.toolbox.schemas] if job.toolbox else []
    if record.revision:
        record.requested = _requested(job.model_name, None if job.adapter else job.model.model_revision)


def check_origin(checkpoint: Path, record: TrainingRecord, base: str) -> None:
    """Raise unless the checkpoint's run had these models."""
    saved = TrainingRecord.of(str(checkpoint))
    pairs = {role: (saved.other_models.get(role), now) for role, now in record.other_models.items()}
    for role, (then, now) in {f"the model {base}": (saved.base, record.base), **pairs}.items():
        if then and now and (difference := then.difference(now)):
            raise ConfigurationError(
                f"The weights of {role} are not those that {checkpoint} was trained with: {difference}. "
                "Restore them, or start a new run."
            )


def recorded_source(checkpoint: Path | None, values: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides for `make_job`, with which a resume opens the commit that its run began on."""
    saved = TrainingRecord.of(str(checkpoint)) if checkpoint else TrainingRecord()
    if saved.requested != _requested(values["model_name_or_path"], values["model_revision"]):
        return {}
    given = values["model_init_kwargs"] or {}
    return {
        "model_init_kwargs": {"revision": saved.revision, **(json.loads(given) if isinstance(given, str) else given)}
    }


def _requested(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"
