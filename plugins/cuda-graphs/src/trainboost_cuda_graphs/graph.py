"""One bucket's forward and backward graphs, as one autograd node.

Outputs and gradients are copied out of the pool. The activations stay there, so if another replay or an earlier
backward has overwritten them, backward first replays its forward, from the same random state.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import starmap
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import get_gradient_edge

from trainboost_cuda_graphs.pool import CaptureFailed, GraphPool, NoRoom
from trainboost_cuda_graphs.trust import compare
from trainboost_kit.compat.graphs import copy_each, is_graph_retained, versions_of
from trainboost_kit.compat.torch import tree_flatten, tree_unflatten
from trainboost_kit.contracts.graphs import FlatCall, Sizes, collecting
from trainboost_kit.outputs.lazy import graph_leaves
from trainboost_kit.patching.attributes import replacing
from trainboost_kit.patching.plans import planned

Slot = tuple[dict[str, Any], str]
"""A module's table of parameters, and a name in it."""

_SCRATCH = 32  # a layer's temporaries, in hidden states
_GRADIENT_COPIES = 3  # as computed, stacked, and copied out


class Graph:
    """The constructor captures `call`, if the pool must grow by at most `room` bytes. It raises `CaptureFailed`."""

    is_trusted = False
    _backward: torch.cuda.CUDAGraph | None = None

    def __init__(self, pool: GraphPool, bucket: Sizes, call: FlatCall, backbone: nn.Module, room: int) -> None:
        self.pool, self.bucket, self._backbone = pool, bucket, backbone
        self._captured_sizes, inputs = call.sizes, call.table(bucket)
        self._table = torch.empty_like(inputs, device=pool.device)
        self._embeddings = None
        if (given := call.embeddings) is not None:
            self._embeddings = given.new_empty(1, bucket.tokens, given.shape[2]).requires_grad_(given.requires_grad)
        self._load(inputs, given)
        self._slots = _trained_slots(backbone) if torch.is_grad_enabled() else []
        with self._own_leaves() as leaves:
            used, needed = pool.warm_up(partial(self._warm_up, call, leaves))
            pool.refuse_waits(partial(self._warm_up, call, leaves))
        torch.cuda.empty_cache()  # a capture can't take back what the allocator has cached
        if max(0, needed - pool.largest_graph) > room:
            raise NoRoom
        pool.largest_graph = max(pool.largest_graph, needed)
        self._slots = [(table, name) for table, name in self._slots if table[name].data_ptr() in used]
        self._distinct_slots = [*{id(table[name]): (table, name) for table, name in self._slots}.values()]  # if tied
        self._hooks: list[Callable[[int], None]] = []
        with self._own_leaves() as leaves, collecting(self._hooks):
            self._forward, output = pool.capture(partial(self._run, call))
            self._output = output.detach()
            if used:
                self._capture_backward(output, leaves)
        # Autograd would otherwise make and destroy a node for each parameter in every step.
        self._accumulators = [get_gradient_edge(table[name]) for table, name in self._distinct_slots]

    def __call__(self, call: FlatCall) -> Any:
        inputs = call.table(self.bucket), call.sizes.tokens, call.embeddings
        parameters = starmap(getitem, self._distinct_slots)
        with self.pool.lock:
            output = _replay(self, *inputs, *parameters) if self._backward else self.forward(*inputs)
            for hook in self._hooks:
                hook(call.sizes.tokens)
        return tree_unflatten([output if each else None for each in self._is_output], self._structure)

    def forward(self, table: Tensor, tokens: int, embeddings: Tensor | None, owner: object = None) -> Tensor:
        with self.pool.lock:
            self._load(table, embeddings)
            self.pool.owner = owner
            self._forward.replay()
            return self._output[:, :tokens].clone()

    def backward(self, grad: Tensor) -> list[Tensor | None]:
        """Straight after `forward`. The gradients of the embeddings, and then of the parameters."""
        assert self._backward is not None
        self.pool.owner = None
        _copy_padded(self._upstream, grad)
        self._backward.replay()
        copies = [each for stack in self._stacks for each in stack.clone().unbind()]
        gradients: list[Tensor | None] = [copies[place] for place in self._places]
        if self._embeddings is None or not self._embeddings.requires_grad:
            return [None, *gradients]
        return [copies[self._places[0]][:, : grad.shape[1]], *gradients[1:]]

    def check(self, call: FlatCall) -> None:
        """Trust the graphs if they agree with an eager run of the padded batch, which draws the same dropout masks."""
        if call.sizes == self._captured_sizes:  # a frozen length wouldn't show
            call = call.variation()
        tokens = call.sizes.tokens
        with torch.random.fork_rng([self.pool.device]), torch.no_grad():
            replayed = self.forward(call.table(self.bucket), tokens, call.embeddings)
            grad = torch.arange(replayed.numel(), device=replayed.device).sin().view_as(replayed) / tokens
            gradients = [each for each in (self.backward(grad) if self._backward else ()) if each is not None]

        def run_eagerly() -> None:
            output = self._run(call)
            compare([replayed], [output.detach()[:, :tokens]])
            if gradients:
                eager = _gradients(output, leaves, self._upstream)
                if leaves[0] is self._embeddings:
                    eager[0] = eager[0][:, :tokens]
                compare(gradients, eager)

        with self._own_leaves() as leaves:
            self.pool.warm_up(run_eagerly)
        self.is_trusted = True

    @contextmanager
    def _own_leaves(self) -> Iterator[list[Tensor]]:
        """Swap the trained parameters for aliases, and stop checkpointing. Gives all that needs a gradient.

        A parameter's own autograd node has the hooks of DDP and the user, and may belong to a stream that no capture
        can join. Checkpointing saves the random state, which a capture can't either.
        """
        real = [table[name] for table, name in self._slots]
        aliases = {id(each): nn.Parameter(each.detach()) for each in real}
        inputs = [self._embeddings] if self._embeddings is not None and self._embeddings.requires_grad else []
        with planned(None), ExitStack() as restoring:
            for (table, name), parameter in zip(self._slots, real, strict=True):
                restoring.callback(table.__setitem__, name, parameter)
                table[name] = aliases[id(parameter)]
            for module in self._backbone.modules():
                if vars(module).get("gradient_checkpointing"):
                    restoring.enter_context(replacing(module, "gradient_checkpointing", False))
            yield [*inputs, *aliases.values()]

    def _load(self, table: Tensor, embeddings: Tensor | None) -> None:
        self._table.copy_(table.pin_memory(), non_blocking=True)
        if self._embeddings is not None and embeddings is not None:
            _copy_padded(self._embeddings.detach(), embeddings.detach())

    def _run(self, call: FlatCall) -> Tensor:
        values, self._structure = tree_flatten(call.run_padded(self.bucket, self._table, self._embeddings))
        self._is_output = [each is not None for each in values]
        outputs = [each for each in values if each is not None]
        if len(outputs) != 1:
            raise CaptureFailed("the call returns more than the last hidden states")
        return outputs[0]

    def _warm_up(self, call: FlatCall, leaves: list[Tensor]) -> tuple[set[int], int]:
        """The addresses of the leaves that get a gradient, and about how many bytes the graphs will hold."""
        device = self.pool.device
        random_state, before = torch.cuda.get_rng_state(device), torch.cuda.memory_allocated(device)
        output = self._run(call)
        needed = torch.cuda.memory_allocated(device) - before + _SCRATCH * output.nbytes
        self.is_random = not torch.equal(random_state, torch.cuda.get_rng_state(device))
        if self.is_random and not torch.is_grad_enabled():
            raise CaptureFailed("it has dropout and no gradient, so it may be run again for the same masks")
        reached = {id(each): each for each in graph_leaves(output)}
        used = [reached.pop(id(each)) for each in leaves if id(each) in reached]
        if any(isinstance(each, nn.Parameter) for each in reached.values()):
            raise CaptureFailed("it trains a parameter from outside its modules")
        if not used:
            return set(), needed
        _gradients(output, used, torch.zeros_like(output))
        return {each.data_ptr() for each in used}, needed + _GRADIENT_COPIES * sum(each.nbytes for each in used)

    def _capture_backward(self, output: Tensor, leaves: list[Tensor]) -> None:
        """Gradients of one shape are stacked, so that a few ops copy them all out."""
        groups = defaultdict(list)
        for index, leaf in enumerate(leaves):
            groups[leaf.shape, leaf.dtype].append(index)
        self._stacks = [self.pool.buffer((len(group), *shape), dtype) for (shape, dtype), group in groups.items()]
        order = [index for group in groups.values() for index in group]
        self._places = sorted(range(len(order)), key=order.__getitem__)
        self._upstream = torch.empty_like(self._output)
        rows = [row for stack in self._stacks for row in stack]
        targets = [rows[place] for place in self._places]
        self._backward, _ = self.pool.capture(lambda: copy_each(targets, _gradients(output, leaves, self._upstream)))


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, table: Tensor, tokens: int, *tensors: Any) -> Tensor:
        ctx.graph, ctx.inputs, ctx.owner = graph, (table, tokens), object()
        ctx.save_for_backward(tensors[0])
        ctx.weights, ctx.versions = tensors[1:], versions_of(tensors[1:])  # cheaper than saving them
        ctx.random_state = torch.cuda.get_rng_state(graph.pool.device) if graph.is_random else None
        return graph.forward(table, tokens, tensors[0], ctx.owner)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        embeddings, graph, pool = ctx.saved_tensors[0], ctx.graph, ctx.graph.pool
        if not is_graph_retained():  # or a loss that the caller keeps would keep the whole pool
            del ctx.graph
        if versions_of(ctx.weights) != ctx.versions:
            raise RuntimeError("A weight was modified by an inplace operation before backward. Step after backward.")
        with pool.lock:
            if pool.owner is not ctx.owner:
                with torch.random.fork_rng([pool.device], enabled=graph.is_random):
                    if graph.is_random:
                        torch.cuda.set_rng_state(ctx.random_state, pool.device)
                    graph.forward(*ctx.inputs, embeddings)
            return None, None, None, *graph.backward(grad)


# This skips the slow checks that `Function.apply` makes of each argument for torch.func.
_replay = super(torch.autograd.Function, _Replay).apply


def _trained_slots(backbone: nn.Module) -> list[Slot]:
    tables = [module._parameters for module in backbone.modules()]
    return [
        (table, name) for table in tables for name, each in table.items() if each is not None and each.requires_grad
    ]


def _gradients(output: Tensor, leaves: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    with torch.autocast("cuda", enabled=False):
        return list(torch.autograd.grad(output, leaves, upstream))


def _copy_padded(target: Tensor, source: Tensor) -> None:
    """The padding is zeroed, since an earlier batch may have left NaN there."""
    target[:, : source.shape[1]].copy_(source)
    target[:, source.shape[1] :].zero_()
