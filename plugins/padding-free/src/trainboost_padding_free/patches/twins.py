"""Runs an encoder, or an encoder and its decoder, with no work on padding.

For each batch, the modules from the model down to its attention get twins: shallow copies with the same weights and
forwards, whose children know that batch. So the model itself never changes, and a recomputation finds its own batch.

| Code | Sees |
|---|---|
| embeddings, masks, and whatever lies between and after the layers | stock's shape, with zeros for the padding |
| a layer's norms, MLP, dropout and residuals, and the projections of its attention | the real tokens, as one row |
| the rest of an attention module, with any relative bias or rotation | stock's shape, as `Padded` tensors |
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from trainboost_kit.compat.rebinding import global_used_by
from trainboost_kit.compat.torch import CALL_OVERRIDE, Convolution
from trainboost_kit.contracts.attention import routed_attention, wrap_attention
from trainboost_kit.models.structure import has_experts
from trainboost_kit.patching.patches import LeaveStock, running_patch
from trainboost_kit.patching.watchers import hook_tables, is_user_code, origins
from trainboost_padding_free.layout import Layout
from trainboost_padding_free.padded import Padded, flatten, is_flat
from trainboost_padding_free.patches.interface import attend_padded
from trainboost_padding_free.spans import Spans

Run = Callable[..., Any]

_REMOTE = "transformers_modules."
_RANGES = (".min_val", ".x_min")  # buffers of quantisation-aware training: torch's, and I-BERT's


class Parts(NamedTuple):
    """A model's modules, by what their twins do."""

    layers: dict[nn.Module, bool]
    """For each, whether it is the decoder's."""
    attentions: set[nn.Module]
    owners: set[nn.Module]
    """Those that hold an attention module or the head."""
    head: nn.Module | None
    may_be_copied: bool
    """Whether twins would do all that the owners and attention modules do."""


def find_parts(model: Any) -> Parts:
    """Raises `LeaveStock` if anything but attention may mix a layer's tokens."""
    modules, head = dict(model.named_modules(remove_duplicate=False)), model.get_output_embeddings()
    paths = {
        name: [modules[name[:at]] for at, letter in enumerate(f"{name}.") if letter == "."]
        for name, module in modules.items()
        if module is head or (_attends(module) and not any(map(_attends, module.children())))
    }
    listed = {item for each in modules.values() if isinstance(each, nn.ModuleList) for item in each}
    attentions = {path[-1] for path in paths.values()} - {head}
    layers: list[Any] = [
        next(filter(listed.__contains__, path), None) for path in paths.values() if path[-1] is not head
    ]
    if not layers or None in layers or not all(type(x).__module__.startswith("transformers.") for x in attentions):
        raise LeaveStock("it has no list of layers with transformers' own attention")
    # Such code may read padding only in training, which no check sees, or write attributes, which a twin would lose.
    if is_user_code(type(model).forward) or any(type(x).__module__.startswith(_REMOTE) for x in modules.values()):
        raise LeaveStock("it has a forward of yours, or remote code")
    if any(name.endswith(_RANGES) for name, _ in model.named_buffers()):
        raise LeaveStock("it records the ranges of its activations, padding included")
    if has_experts(model.config) or any(isinstance(each, Convolution) for each in nn.ModuleList(layers).modules()):
        raise LeaveStock("its layers have experts or convolutions")
    # A check on a few tokens would make BigBird change its attention for good.
    if any(getattr(x, "chunk_size_feed_forward", 0) or hasattr(x, "set_attention_type") for x in modules.values()):
        raise LeaveStock("its layers depend on the batch's length")
    owners = {each for path in paths.values() for each in path[:-1]}
    may_be_copied = all(map(_may_be_copied, owners | attentions))
    decoder = set(model.get_decoder().modules() if model.config.is_encoder_decoder else ())
    return Parts({each: each in decoder for each in layers}, attentions, owners, head, may_be_copied)


def _uses_interface(module: nn.Module) -> bool:
    return global_used_by(type(module).forward, "ALL_ATTENTION_FUNCTIONS") is not None


def _attends(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and (_uses_interface(module) or "softmax" in code.co_names)


def _may_be_copied(module: nn.Module) -> bool:
    """Whether its class's forward does all of its work. Hooks of ours around a whole backbone only take notes."""
    known = ("transformers.", "trainboost") if isinstance(module, PreTrainedModel) else "transformers."
    hooks = [hook for table in hook_tables(module) for hook in table.values()]
    is_replaced = "forward" in vars(module) and not getattr(running_patch(module), "replaces", False)
    has_known_hooks = all(next(origins(each)).startswith(known) for each in hooks)
    return has_known_hooks and not is_replaced and getattr(module, CALL_OVERRIDE) is None


def twin(module: Any, child: Callable[[nn.Module], nn.Module] = lambda each: each, run: Run | None = None) -> Any:
    """A copy with other children. With `run`, calling it runs just that, with no hooks or checkpoint."""
    copy = object.__new__(type(module))
    children = {name: None if each is None else child(each) for name, each in module._modules.items()}
    vars(copy).update(vars(module), _modules=children, **{CALL_OVERRIDE: run})
    vars(copy).pop("forward", None)
    if run is not None:
        vars(copy)["gradient_checkpointing"] = False
    return copy


def with_parts(module: nn.Module, parts: Parts, replace: Callable[[nn.Module], nn.Module | None]) -> Any:
    """A twin in which `replace` gives the new modules, or None to look further inside."""

    def child(each: nn.Module) -> nn.Module:
        if (found := replace(each)) is not None:
            return found
        return with_parts(each, parts, replace) if each in parts.owners else each

    return twin(module, child)


@dataclass
class UnpaddedPass:
    """One batch's way through the model."""

    parts: Parts
    source: Layout
    """The encoder's tokens."""
    target: Layout | None = None
    """The decoder's."""
    first: Layout | None = None
    """Each row's first token, if the last layer's others aren't read."""
    labelled: Tensor | None = None
    """The indices of the labels, if the head is to get only those positions."""
    on_layer: Callable[[Layout, Tensor], None] = lambda layout, states: None
    """Gets each layer's flat output."""
    ran: set[nn.Module] = field(default_factory=set)
    spans: dict[Any, Spans] = field(default_factory=dict)
    """For the lengths of the queries and keys of each attention that has run."""

    def run(self, model: Any, kwargs: dict[str, Any]) -> Any:
        """The model's own forward. With `labelled`, its logits and labels are one row."""
        if self.labelled is not None:
            labels = kwargs["labels"]
            kwargs = kwargs | {"labels": labels.flatten()[self.labelled][None]}
            if self.target is not None and kwargs.get("decoder_input_ids") is None:
                kwargs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
        return type(model).forward(with_parts(model, self.parts, self._replace), **kwargs)

    def _replace(self, module: nn.Module) -> nn.Module | None:
        if module in self.parts.layers:
            return twin(module, run=partial(self._run_layer, module))
        if module is self.parts.head and (labelled := self.labelled) is not None:
            return twin(module, run=lambda states: module(states.flatten(0, 1).index_select(0, labelled)[None]))
        return None

    def _run_layer(self, layer: nn.Module, states: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        layout = self.target if self.parts.layers[layer] else self.source
        if layout is None or states.shape[:2] != layout.shape:
            raise LeaveStock("its layers don't get the batch's shape")
        self.ran.add(layer)
        is_last = layer is next(reversed(self.parts.layers))
        queries = self.first if self.first is not None and is_last else layout
        inputs = queries.flatten(states)
        attention = _Attention(queries, layout, self.source if layout is self.target else None, self.spans)
        if queries is not layout:
            attention.inputs = inputs, layout.flatten(states)
        flat = with_parts(
            layer, self.parts, lambda each: attention.twin(each) if each in self.parts.attentions else None
        )
        args, kwargs = _map_arguments(lambda each: None if isinstance(each, Cache) else each, args, kwargs)
        output = flat(inputs, *args, **kwargs)
        states = output if isinstance(output, Tensor) else output[0]
        self.on_layer(queries, states)
        return with_states(output, queries.restore(states))


def with_states(output: Any, states: Tensor) -> Any:
    """A layer's output, with other hidden states."""
    return states if isinstance(output, Tensor) else (states, *output[1:])


@dataclass
class _Attention:
    """Runs one layer's attention modules."""

    queries: Layout
    tokens: Layout
    source: Layout | None
    """The encoder's tokens, in a decoder's layer."""
    spans: dict[Any, Spans]
    inputs: tuple[Tensor, Tensor] | None = None
    """If there are fewer queries than tokens: the layer's input for each."""

    def twin(self, module: nn.Module) -> nn.Module:
        return twin(module, run=partial(self._run, module))

    def _run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        states, keys = next(iter((*args, *kwargs.values()))), self.tokens
        if self.inputs is not None and states is not self.inputs[0]:
            raise LeaveStock("its layers change their input before attention")
        padded = Padded(states if self.inputs is None else self.inputs[1], self.tokens)

        def pad(value: Any) -> Any:
            nonlocal keys
            if value is states:
                return padded
            if self.source and isinstance(value, Tensor) and value.ndim == 3 and value.shape[:2] == self.source.shape:
                keys = self.source
                return Padded(keys.flatten(value), keys)
            return value

        args, kwargs = _map_arguments(pad, args, kwargs)
        stays_flat = _uses_interface(module) and states.is_cpu
        project = partial(self._project, stays_flat)
        inner = twin(module, lambda each: twin(each, run=partial(project, each)) if _is_linear(each) else each)
        if stays_flat:
            lengths = tuple(self.queries.spans.query_lengths), tuple(keys.spans.query_lengths)
            spans = self.spans.get(lengths) or self.spans.setdefault(lengths, Spans([*lengths[0]], [*lengths[1]]))
            wrap_attention(inner, partial(attend_padded, self.queries, keys, spans))
        output = (routed_attention(module) if stays_flat else type(module).forward)(inner, *args, **kwargs)
        return with_states(output, flatten(output if isinstance(output, Tensor) else output[0], self.queries))

    def _project(self, stays_flat: bool, linear: nn.Module, x: Any) -> Tensor:
        if is_flat(x):
            layout = x.plan
        elif x.ndim == 3 and x.shape[:2] == self.tokens.shape and len(x) > 1:  # one row may be a table of positions
            layout = self.tokens
        else:
            return linear(x.value() if isinstance(x, Padded) else x)
        output = linear(flatten(x, layout))
        return Padded(output, layout) if stays_flat else layout.restore(output)


def _is_linear(module: nn.Module) -> bool:
    """Adapted and quantised ones too."""
    return hasattr(module, "in_features")


def _map_arguments(function: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return [*map(function, args)], {name: function(value) for name, value in kwargs.items()}
