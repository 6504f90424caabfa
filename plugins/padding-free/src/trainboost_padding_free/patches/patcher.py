"""Installs the patch on one model, and keeps its records."""

from transformers import PreTrainedModel

from trainboost import PatchRecord
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.patching.patches import LeaveStock, installed_patch, patch_module
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.shared_masks import SharedMasks


class Unpadder:
    def __init__(self, share_prefixes: bool = True, share_under_dropout: bool = True) -> None:
        self.shared_masks = SharedMasks(share_under_dropout)
        self._unpadding = PatchRecord("unpadding")
        self._sharing = PatchRecord("shared_prefixes") if share_prefixes else None

    def apply(self, model: Model, splits_sequences: bool = False) -> None:
        model = causal_lm(model)
        name = getattr(model, "base_model_prefix", "")
        try:
            if splits_sequences:
                raise LeaveStock("context or sequence parallelism is on")
            if name not in model._modules or model.get_output_embeddings() is None:
                raise LeaveStock("the model is not a backbone and a language-model head")
            is_new = backbone_patch(model) is None
            patch = patch_module(model.base_model, BackbonePatch, self._unpadding)
        except LeaveStock as reason:
            self._unpadding.left[name] = str(reason)
            return
        patch.sharing, patch.shared_masks, patch.name = self._sharing, self.shared_masks, name
        patch.update_records()
        if is_new:  # first, because a fused head takes the labels out of the arguments
            model.register_forward_pre_hook(patch.note_request, with_kwargs=True, prepend=True)

    def records(self) -> list[PatchRecord]:
        return [record for record in (self._unpadding, self._sharing) if record is not None]


def backbone_patch(model: Model) -> BackbonePatch | None:
    return installed_patch(causal_lm(model).base_model, BackbonePatch)


def unpads(model: PreTrainedModel) -> bool:
    return (patch := backbone_patch(model)) is not None and patch.problem is None
