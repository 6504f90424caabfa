"""Whether a backbone can run on a flat batch: by its structure, and by a comparison with stock on its first batch."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from trainboost_kit.compat.torch import tree_map_only
from trainboost_kit.compat.transformers import attention_name
from trainboost_kit.contracts.attention import other_forwards, route_attention, stock_attention
from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.patching.patches import LeaveStock, Patch
from trainboost_kit.patching.state import ModuleState
from trainboost_kit.patching.watchers import is_user_code
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.patches import checks
from trainboost_padding_free.patches.flat import complete_inputs, make_context, run_in_context
from trainboost_padding_free.patches.interface import attend_by_document, choose_mask
from trainboost_padding_free.patches.last_layer import skip_unscored_tokens
from trainboost_padding_free.patches.planner import Planner


class Support:
    """Two threads may both run a check, and find the same."""

    def __init__(self, backbone: Patch, planner: Planner) -> None:
        self._backbone, self._planner = backbone, planner
        self.recurrent_layers = checks.recurrent_layers(backbone.module)
        self.attentions: list[nn.Module] = []
        self.problem: str | None = None
        """Why the model can never run flat."""
        self._named_attentions: dict[str, nn.Module] = {}
        self._routes: list[Any] = []
        self._verdicts: dict[tuple[str, tuple[int, ...]], str | None] = {}
        """What the comparison found, for each stock implementation and each set of `other_forwards`."""
        self._has_checked_packing = False

    def install(self) -> None:
        """Once the backbone has its patch."""
        if self.attentions or self.problem:
            return
        module = self._backbone.module
        try:
            attentions = checks.checked_attention_layers(module)
        except LeaveStock as reason:
            self.problem = str(reason)
            return
        self.attentions, self._named_attentions = [*attentions.values()], attentions
        self._routes = route_attention(module, attentions, choose_mask)
        skip_unscored_tokens(module, attentions, self.recurrent_layers)

    def check(self, state: ModuleState) -> None:
        """Before a flat call. Sets `problem` if the model can never run flat, and raises if only this call can't."""
        if state.derive(checks.adapts_row_by_row):
            raise LeaveStock("the adapters differ from row to row")
        if self.problem is not None:
            return
        implementation = attention_name(self._backbone.module.config.get_text_config())
        if self.attentions and is_user_code(stock_attention(implementation, self.attentions[0])):
            raise LeaveStock("the attention function is one of yours")  # a few tokens can't show what it does on many
        key = implementation, (forwards := state.derive(self._other_forwards))
        if key not in self._verdicts:
            if dist.is_available() and dist.is_initialized() and implementation in dict([*self._verdicts]):
                # The forwards may have changed on this rank alone, and a comparison may need all ranks.
                self._verdicts[key] = "something else has replaced a forward that we need" if forwards else None
            else:
                verdict = self._compare_with_stock()
                if verdict and forwards:
                    route_attention(self._backbone.module, self._named_attentions, choose_mask)
                    verdict = self._compare_with_stock()
                self._verdicts[key] = verdict
        if forwards and self._verdicts[key] and None in self._verdicts.values():  # it ran flat without them
            raise LeaveStock(self._verdicts[key])
        self.problem = self._verdicts[key]

    def check_packing(self, kwargs: dict[str, Any]) -> None:
        """For a model with a `problem`. Raises if it gets packed rows, and would mix their documents."""
        positions = kwargs.get("position_ids")
        if not self._has_checked_packing and positions is not None and positions.ndim == 2:
            mask = kwargs.get("attention_mask")
            restarts = positions[..., 1:] == 0
            if isinstance(mask, Tensor) and mask.shape == positions.shape:
                restarts &= mask[:, 1:] * mask[:, :-1] > 0
            elif mask is not None:  # the caller's own, which may keep documents apart
                return
            if restarts.any():
                checks.refuse_if_documents_mix(self._backbone.module, self._backbone.stock, kwargs)
                self._has_checked_packing = True

    def segments(self, layout: Layout) -> Segments | None:
        return Segments(layout.spans.previous) if self.recurrent_layers else None

    def _other_forwards(self, model: nn.Module) -> tuple[int, ...]:
        return other_forwards(self._routes)

    def _compare_with_stock(self) -> str | None:
        """On the first batch, when the weights are on their device and the adapters are in place."""
        arguments = self._backbone.module, self._backbone.stock, self._run_flat
        try:
            self._planner.shift_limit = checks.compare_with_stock(*arguments)
            if self.recurrent_layers:
                self._planner.ignores_left_padding = checks.ignores_left_padding(*arguments)
        except LeaveStock as reason:
            return str(reason)
        return None

    def _run_flat(self, layout: Layout, ids: Tensor, positions: Tensor) -> Any:
        """It also makes sure that every layer gets the documents, which a comparison in 16 bits might miss."""
        reached = set()

        def attend(implementation: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            reached.add(module)
            return attend_by_document(implementation, module, *args, **kwargs)

        context = replace(make_context(layout, self.segments(layout)), attend=attend)
        inputs = complete_inputs({"input_ids": layout.flatten(ids), "position_ids": layout.flatten(positions)}, context)
        output = run_in_context(self._backbone.stock, context, inputs)
        if not reached.issuperset(self.attentions):
            raise LeaveStock("its attention is not causal, or has a bias or mask of its own")
        if context.segments and not context.segments.readers.issuperset(map(id, self.recurrent_layers)):
            raise LeaveStock("it doesn't tell its recurrent layers where documents begin")
        self._planner.note_layers(layout)
        return tree_map_only(Tensor, layout.restore, output)
