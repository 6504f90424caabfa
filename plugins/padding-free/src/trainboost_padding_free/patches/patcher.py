"""Installs the patch, and keeps its records."""

from typing import Any

from trainboost import PatchRecord
from trainboost_kit.contracts.head import causal_lm
from trainboost_kit.patching.patches import LeaveStock, installed_patch, patch_module
from trainboost_padding_free.patches.backbone import BackbonePatch
from trainboost_padding_free.patches.shared_masks import SharedMasks


class Patcher:
    def __init__(self, share_prefixes: bool = True, share_under_dropout: bool = True) -> None:
        self.shared_masks = SharedMasks(share_under_dropout)
        self._unpadding = PatchRecord("unpadding")
        self._sharing = PatchRecord("shared_prefixes") if share_prefixes else None
        self._patch: BackbonePatch | None = None
        self._name = ""

    def apply(self, model: Any, splits_sequences: bool = False) -> None:
        model = causal_lm(model)
        self._name = getattr(model, "base_model_prefix", "")
        try:
            if splits_sequences:
                raise LeaveStock("context or sequence parallelism is on")
            if self._name not in model._modules or model.get_output_embeddings() is None:
                raise LeaveStock("the model is not a backbone and a language-model head")
            is_new = installed_patch(model.base_model) is None
            self._patch = patch_module(model.base_model, BackbonePatch, self._unpadding)
        except LeaveStock as reason:
            self._unpadding.left[self._name] = str(reason)
            return
        self._patch.sharing, self._patch.shared_masks = self._sharing, self.shared_masks
        if is_new:  # first, because a fused head takes the labels out of the arguments
            model.register_forward_pre_hook(self._patch.note_request, with_kwargs=True, prepend=True)

    def records(self) -> list[PatchRecord]:
        records = [record for record in (self._unpadding, self._sharing) if record is not None]
        if self._patch is not None:
            for record in records:
                record.patched = [] if self._patch.problem else [self._name]
            self._unpadding.left = {self._name: self._patch.problem} if self._patch.problem else {}
        return records


def unpads(model: Any) -> bool:
    patch = installed_patch(causal_lm(model).base_model)
    return isinstance(patch, BackbonePatch) and patch.problem is None
