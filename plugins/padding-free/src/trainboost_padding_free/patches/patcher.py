"""Installs the patch on one model, and keeps its records."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from trainboost import PatchRecord
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.models.engine import set_engine
from trainboost_kit.outputs.readers import Readers
from trainboost_kit.patching.patches import LeaveStock, installed_patch, patch_module
from trainboost_kit.patching.watchers import is_user_code
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.checks import text_model
from trainboost_padding_free.patches.encoder import EncoderPatch, has_encoder
from trainboost_padding_free.patches.encoder_check import is_bare
from trainboost_padding_free.patches.engine import PrefixEngine
from trainboost_padding_free.patches.pictures import PicturePatch
from trainboost_padding_free.patches.rollouts import GeneratePatch
from trainboost_padding_free.patches.shared_masks import SharedMasks
from trainboost_padding_free.patches.tower import METHOD, TowerPatch, has_tower
from trainboost_padding_free.patches.trainer_head import score_only_labels

if TYPE_CHECKING:
    from transformers import Trainer

_ALWAYS_UNPAD = " If your code ignores padded positions, 'always_unpad: true' under 'padding_free' skips those again."


class Unpadder:
    def __init__(self, share_prefixes: bool, share_under_dropout: bool, rollouts: bool, always_unpad: bool) -> None:
        self._always_unpad = always_unpad
        self.shared_masks = SharedMasks(share_under_dropout)
        self._unpadding = PatchRecord("unpadding")
        self._sharing = PatchRecord("shared_prefixes") if share_prefixes else None
        self._rollouts = PatchRecord("rollouts") if rollouts else None
        self._engine, self._pictures = PatchRecord("engine"), PatchRecord("distinct_pictures")

    def apply(self, model: Model, splits_sequences: bool) -> None:
        model = causal_lm(model)
        name = getattr(model, "base_model_prefix", "")
        try:
            if splits_sequences:
                raise LeaveStock("context or sequence parallelism is on")
            if has_encoder(model):
                self._apply_to_encoder(model)
                return
            if name not in model._modules or (model.get_output_embeddings() is None and not _is_classifier(model)):
                raise LeaveStock("the model is not a backbone and a language-model or classification head")
            patch = patch_module(model.base_model, BackbonePatch, self._unpadding)
        except LeaveStock as reason:
            self._unpadding.left[name] = str(reason)
            return
        patch.support.install()
        patch.planner.sharing, patch.planner.shared_masks = self._sharing, self.shared_masks
        patch.name, patch.readers, patch.always_unpad = name, Readers.of(model), self._always_unpad
        patch.readers.other_cure = "" if self._always_unpad else _ALWAYS_UNPAD
        patch.readers.predict_flat = patch.predict_flat
        patch.planner.is_classifier = _is_classifier(model)
        patch.update_records()
        if has_tower(backbone := model.base_model):
            tower = vars(backbone).get(METHOD)
            tower = tower if isinstance(tower, TowerPatch) else TowerPatch(backbone, self._pictures, patch.watcher)
            tower.record, self._pictures.patched = self._pictures, [METHOD]
            with suppress(LeaveStock):  # a call with pictures then runs stock, and is counted
                pictures = patch_module(text_model(backbone), PicturePatch, self._unpadding)
                pictures.backbone, pictures.tower, patch.pictures = patch, tower, pictures.run_backbone
        if self._rollouts is not None and model.can_generate():
            if not isinstance(rollouts := vars(model).get("generate"), GeneratePatch):
                rollouts = GeneratePatch(model, patch, self._rollouts)
            rollouts.record, self._rollouts.patched = self._rollouts, ["generate"]
            set_engine(model, partial(PrefixEngine, rollouts, self._engine))
            self._engine.patched = [name]

    def _apply_to_encoder(self, model: PreTrainedModel) -> None:
        self._sharing = None
        model = model.base_model if is_user_code(type(model).forward) else model
        if is_bare(model) and not self._always_unpad:
            raise LeaveStock(f"the head is yours, and may read every position.{_ALWAYS_UNPAD}")
        patch = patch_module(model, EncoderPatch, self._unpadding)
        patch.readers, patch.always_unpad = Readers.of(model), self._always_unpad
        patch.readers.is_classifier = False  # the patch finds out for itself what the head reads
        self._unpadding.patched = [""]

    def prepare(self, trainer: "Trainer") -> None:
        """For the model that `trainer` trains."""
        if patch := backbone_patch(trainer.model):
            patch.planner.shared_masks.note_trainer(trainer)
        if unpads(trainer.model):
            score_only_labels(trainer.model)

    def records(self) -> list[PatchRecord]:
        """The records for rollouts, the engine and pictures appear only if the job had any."""
        found = [record for record in (self._unpadding, self._sharing) if record is not None]
        optional = (each for each in (self._rollouts, self._engine, self._pictures) if each is not None)
        return found + [each for each in optional if each.calls or each.fallbacks]


def _is_classifier(model: PreTrainedModel) -> bool:
    """Whether it is one of transformers' sequence classifiers, which pool one token of each row."""
    kind = type(model)
    is_own = kind.__module__.startswith("transformers.") and kind.__name__.endswith("ForSequenceClassification")
    return is_own and hasattr(model, "score")


def backbone_patch(model: Model) -> BackbonePatch | None:
    inner = causal_lm(model)
    return installed_patch(getattr(inner, "base_model", inner), BackbonePatch)


def unpads(model: PreTrainedModel) -> bool:
    return (patch := backbone_patch(model)) is not None and patch.problem is None
