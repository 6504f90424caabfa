"""The check that modules are as they were."""

import copy
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from trainboost_kit.patching.state import current_state


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts, self.spare = nn.ModuleDict({"linear": nn.Linear(3, 3)}), nn.ModuleList()
        self.scales, self.merged, self.table, self.last = {"a": 1.0}, [], np.zeros(3), torch.zeros(2)
        self.register_buffer("shift", torch.zeros(3))


def hook_in_a_new_table(block):
    block._forward_hooks = OrderedDict()
    current_state(block)
    block.register_forward_hook(print)


CHANGES = {
    "mode": lambda block: block.parts.linear.eval(),
    "setting": lambda block: block.scales.update(a=2.0),
    "an empty list": lambda block: block.merged.append("a"),
    "an array": lambda block: setattr(block, "table", np.ones(3)),
    "a tensor for a number": lambda block: block.scales.update(a=torch.ones(2)),
    "none for a tensor": lambda block: setattr(block, "shift", None),
    "a first buffer": lambda block: block.parts.linear.register_buffer("extra", torch.ones(1)),
    "one more weight": lambda block: block.register_buffer("extra", torch.ones(1)),
    "child": lambda block: block.parts.update({"linear": nn.Linear(3, 3)}),
    "first child": lambda block: block.spare.append(nn.ReLU()),
    "hook": lambda block: block.parts.linear.register_full_backward_hook(print),
    "hook in a new table": hook_in_a_new_table,
    "forward": lambda block: setattr(block.parts.linear, "forward", print),
    "class": lambda block: setattr(block, "__class__", type("Other", (Block,), {})),
    "requires_grad": lambda block: block.parts.linear.bias.requires_grad_(False),
    "dtype": lambda block: block.half(),
    "device": lambda block: block.to("meta"),
    "shape": lambda block: block.shift.resize_(4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_gives_another_state(change):
    block = Block()
    state = current_state(block)
    assert current_state(block) is state
    CHANGES[change](block)
    assert current_state(block) is not state


def test_a_global_hook_or_a_class_with_a_new_forward_gives_another_state(monkeypatch):
    state = current_state(Block())
    with nn.modules.module.register_module_forward_hook(print):
        assert not state.is_current()
    assert state.is_current()
    monkeypatch.setattr(Block, "forward", print, raising=False)
    assert not state.is_current()


def test_values_and_swapped_weights_leave_the_state():
    block = Block()
    state = current_state(block)
    block.parts.linear.weight, block.last = nn.Parameter(torch.ones(3, 3)), torch.ones(7)
    assert current_state(block) is state
    assert set(state.weights()) == {*block.parameters(), *block.buffers()}


def test_notes_that_a_module_never_reads_leave_the_state():
    block = Block()
    block.step, block.history = 0, {}
    block.history["itself"] = block.history
    state = current_state(block)
    block.step, block.history["loss"] = 1, 0.5
    assert current_state(block) is state
    block.parts.linear.in_features = 4
    assert current_state(block) is not state


def test_no_state_keeps_an_output_that_a_module_has_dropped():
    block = Block()
    block.last = CausalLMOutput(logits=torch.ones(2))
    state, logits = current_state(block), weakref.ref(block.last.logits)
    block.last = CausalLMOutput(logits=torch.zeros(2))
    assert logits() is None
    assert current_state(block) is state


def test_what_was_derived_returns_with_its_state():
    block, calls = Block(), []
    for mode in (True, False, True, False):
        current_state(block.train(mode)).derive(calls.append)
    twin = copy.deepcopy(block)
    current_state(twin).derive(calls.append)
    assert calls == [block, block, twin]


def test_what_was_derived_during_a_change_is_not_kept():
    block = Block()
    state = current_state(block)
    state.derive(nn.Module.eval)
    block.train()
    state.derive(nn.Module.eval)
    assert not block.training


def test_a_lazy_module_has_a_state():
    lazy = nn.LazyLinear(2)
    state = current_state(lazy)
    lazy(torch.ones(3))
    assert not state.is_current()
