"""Flattens a batch on its way into the backbone, and gives the outputs back in the caller's shape."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainboost import PatchRecord
from trainboost.kit import head as protocol
from trainboost.kit.ops import product_dtype
from trainboost.kit.patching import LeaveStock, Patch
from trainboost_padding_free import layout as layouts
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.ops.attention import has_native
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.interface import BYSTANDERS, Recomputation, attending_by_document
from trainboost_padding_free.patches.last_layer import LastMlp

_BATCH = {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}
# A collator's description of packed rows, which the layout replaces.
_PACKING_HINTS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_LEAST_SAVING = 0.02


class BackbonePatch(Patch):
    sharing: PatchRecord | None = None
    """The record of prefix sharing, if that is on."""
    request: dict[str, Any] | None = None
    """The arguments of the model's call that is under way, which hold the labels."""

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        self._checked = self._checked_packing = False
        self._last_mlp: LastMlp | None = None
        self._switches: list[tuple[nn.Module, str]] = []
        self._adapters: list[str] = []
        self._adapter_layers: list[nn.Module] = []
        self.problem: str | None = None
        try:
            layers = checks.checked_attention_layers(module)
        except LeaveStock as reason:
            self.problem = str(reason)
            return
        for attention in layers.values():
            Recomputation(attention)
        name, attention = layers.popitem()
        mlp = getattr(module.get_submodule(name.rpartition(".")[0]), "mlp", None)
        if type(mlp).__name__.endswith("MLP") and not hasattr(mlp, "experts"):
            assert mlp is not None
            self._last_mlp = LastMlp(attention, mlp)

    def note_request(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        labelled = kwargs.get("labels") is not None or kwargs.get("shift_labels") is not None
        if torch.compiler.is_compiling():
            return
        self.request = kwargs if labelled else None
        if (adapters := list(getattr(model, "peft_config", ()))) != self._adapters:
            self._adapters = adapters
            self._survey()

    def _survey(self) -> None:
        self._switches = checks.randomness_switches(self.module)
        self._adapter_layers = [module for module in self.module.modules() if "base_layer" in module._modules]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # ever-changing shapes would defeat the compiler
            return self.stock(*args, **kwargs)
        request, self.request = self.request, None
        has_cache = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
        is_training = self.module.training and torch.is_grad_enabled() and not kwargs.get("use_cache")
        if has_cache or not (request or is_training) or len(args) > 1:
            return self.stock(*args, **kwargs)  # generation and plain inference
        if args:
            kwargs["input_ids"] = args[0]
        try:
            if checks.adapts_row_by_row(self._adapter_layers):
                raise LeaveStock("the adapters differ from row to row")
            self._check_once()
            if self.problem is not None:
                self._check_packing({**(request or {}), **kwargs})
                return self.stock(**kwargs)
            layout, positions = self._plan(kwargs, request)
        except LeaveStock as reason:
            self.record.fallbacks[str(reason)] += 1
            return self.stock(**kwargs)
        self.record.calls += 1
        return self._run_flat(layout, positions, kwargs)

    def _check_once(self) -> None:
        """On the first batch, when the weights are on their device and the adapters are in place."""
        if self.problem is None and not self._checked:
            self._checked = True
            self._survey()
            try:
                checks.compare_with_stock(
                    self.module,
                    self.stock,
                    lambda layout, ids, positions: self._run_flat(layout, positions, {"input_ids": ids}),
                )
            except LeaveStock as reason:
                self.problem = str(reason)

    def _check_packing(self, kwargs: dict[str, Any]) -> None:
        positions = kwargs.get("position_ids")
        if not self._checked_packing and positions is not None and positions.ndim == 2:
            mask = kwargs.get("attention_mask")
            restarts = positions[..., 1:] == 0
            if isinstance(mask, Tensor) and mask.shape == positions.shape:
                restarts &= mask[:, 1:] * mask[:, :-1] > 0
            elif mask is not None:  # the caller's own, which may keep documents apart
                return
            if restarts.any():
                checks.refuse_if_documents_mix(self.module, self.stock, kwargs)
                self._checked_packing = True

    def _plan(self, kwargs: dict[str, Any], request: dict[str, Any] | None) -> tuple[Layout, Tensor]:
        config = self.module.config.get_text_config()
        inputs, mask, positions = _batch_of(kwargs, config)
        on_host = positions.cpu().numpy()
        real = None if mask is None else mask.cpu().numpy() != 0
        if real is None and (np.diff(on_host) > 1).any():
            raise LeaveStock("the positions skip forward")
        documents = layouts.find_documents(on_host, real)
        is_packed = len(documents) > (len(on_host) if real is None else real.any(1).sum())
        if getattr(config, "sliding_window", None) and any(each[-1] - each[0] >= len(each) for each in documents):
            raise LeaveStock("a sliding window would span padding inside a row")

        scored = _scored(request, on_host.shape)
        if scored is not None and real is not None and (scored & ~real).any():
            raise LeaveStock("a label is predicted from a padded position")
        # Only a trainer that asks for scores is sure to read nothing but the labelled positions.
        if request is None or scored is None or not scored.any() or not _wants_only_scores(self.module, request):
            scored = None
        else:
            documents = layouts.without_unscored_tails(documents, scored)
        if not documents:
            raise LeaveStock("the batch is all padding")
        if _frequencies_follow_length(config) and not any(
            on_host.reshape(-1)[each[-1]] == on_host.max() for each in documents
        ):
            documents.append(np.array([on_host.argmax()]))  # a dropped token, kept only for its position

        tokens = inputs.cpu().numpy() if self._may_share(kwargs) else None
        layout = layouts.plan(documents, on_host, inputs.device, tokens, scored)
        saves_little = len(layout.sources) > (1 - _LEAST_SAVING) * on_host.size and not is_packed
        if saves_little and not has_native(inputs.device, product_dtype(self.module.get_input_embeddings().weight)):
            raise LeaveStock("there is next to nothing to remove")
        if self.sharing is not None and layout.key_sources is not None:
            self.sharing.calls += 1
        return layout, positions

    def _may_share(self, kwargs: dict[str, Any]) -> bool:
        if self.sharing is None:
            return False
        if kwargs.get("input_ids") is None or self._adds_noise():
            self.sharing.fallbacks["equal tokens may have unequal embeddings"] += 1
        elif any(module.training and getattr(module, name) > 0 for module, name in self._switches):
            self.sharing.fallbacks["dropout or jitter makes each row's prefix its own (is lora_dropout 0?)"] += 1
        else:
            return True
        return False

    def _adds_noise(self) -> bool:
        return self.module.training and hasattr(self.module.get_input_embeddings(), "neftune_noise_alpha")

    def _run_flat(self, layout: Layout, positions: Tensor, kwargs: dict[str, Any]) -> Any:
        name = "inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"
        inputs = kwargs[name]
        if name == "input_ids" and self._adds_noise():  # NEFTune scales its noise by the padded length
            name, inputs = "inputs_embeds", self.module.get_input_embeddings()(inputs)
        flat = {key: value for key, value in kwargs.items() if key not in _BATCH | _PACKING_HINTS}
        flat |= {name: layout.flatten(inputs), "position_ids": layout.flatten(positions), "use_cache": False}
        # With a mask, transformers doesn't look for packed rows, which would make it wait for the device.
        flat["attention_mask"] = torch.ones_like(flat["position_ids"], dtype=torch.bool)
        if self._last_mlp is not None:
            self._last_mlp.forget()
        with attending_by_document(self.module.config.get_text_config(), layout, self.record):
            return tree_map_only(Tensor, layout.restore, self.stock(**flat))


def _batch_of(kwargs: dict[str, Any], config: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    """Tokens or embeddings, the padding mask, and positions for each row."""
    inputs = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    known = _BATCH | _PACKING_HINTS | BYSTANDERS - {"cache_position"}
    if unknown := [name for name, value in kwargs.items() if isinstance(value, Tensor) and name not in known]:
        raise LeaveStock(f"the batch has {unknown[0]}")
    if (
        kwargs.get("output_attentions")
        or getattr(config, "output_attentions", False)
        or kwargs.get("is_causal") is False
    ):
        raise LeaveStock("the caller asks for attention weights, or for attention that isn't causal")
    if inputs is None or inputs.ndim < 2 or (positions is None and kwargs.get("cu_seq_lens_q") is not None):
        raise LeaveStock("the batch has no rows of tokens, or is packed without position_ids")
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == inputs.shape[:2]):
        raise LeaveStock("the caller brings a mask of its own")
    if positions is None:
        positions = torch.arange(inputs.shape[1], device=inputs.device)[None]
    if positions.ndim != 2 or positions.is_floating_point():
        raise LeaveStock("the positions are not one whole number for each token")
    return inputs, mask, positions.expand(inputs.shape[:2])


def _scored(request: dict[str, Any] | None, shape: tuple[int, ...]) -> Any:
    """Which positions predict a label."""
    if request is None:
        return None
    ignored = request.get("ignore_index", protocol.IGNORE_INDEX)
    targets = protocol.next_token_targets(request.get("labels"), request.get("shift_labels"), ignored)
    return (targets != ignored).cpu().numpy() if targets.shape == shape else None


def _wants_only_scores(backbone: Any, request: dict[str, Any]) -> bool:
    return bool(request.get("fused_lm_head")) and not protocol.wants_router_logits(backbone, request)


def _frequencies_follow_length(config: Any) -> bool:
    """Dynamic RoPE and LongRoPE choose their frequencies by the batch's largest position, padding included."""
    settings = str(getattr(config, "rope_parameters", None))
    return "dynamic" in settings or "longrope" in settings
