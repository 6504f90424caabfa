"""Calls of the real ops, which differ in one setting at a time, give the same bits from a tape as from their Python."""

import random
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from op_cases.peft import random_codebook, random_gptq

from trainboost_fused_ops.ops.gated import GELU, SILU, activate
from trainboost_fused_ops.ops.gated_norm import gated_norm
from trainboost_fused_ops.ops.linear import lean_linears
from trainboost_fused_ops.ops.lora import add_lora
from trainboost_fused_ops.ops.lora_mlp import lora_mlp
from trainboost_fused_ops.ops.projections import Group, project
from trainboost_fused_ops.ops.rms_norm import rms_norm
from trainboost_fused_ops.ops.rope import rope_pair
from trainboost_kit.contracts.frozen import DenseWeight
from trainboost_kit.kernels import cpu, tape
from trainboost_kit.kernels.backends import use_backend
from trainboost_kit.testing.cases import Maker
from trainboost_peft.ops.linear import packed_linear

WIDTH, RANK = 32, 4
# The first of each is the usual one.
SETTINGS = {
    "tokens": [9, 1, 10],
    "dtype": [torch.float32, torch.bfloat16],
    "autocast": [False, True],
    "layout": ["contiguous", "offset", "rows apart", "transposed"],
    "grad_layout": ["contiguous", "offset", "rows apart", "transposed"],
    "mode": [torch.enable_grad, torch.no_grad, torch.inference_mode],
    "frozen": [None, "x", "parameters"],
    "scale": [1.0, 1, True, 0.5],
    "is_other_form": [False, True],
    "has_bias": [False, True],
    "dropout": [0.0, 0.3],
    "weight": ["dense", "NF4", "GPTQ", "GPTQ in activation order"],
    "has_recipe": [False, True],
    "is_aliased": [False, True],
    "ignores_an_output": [False, True],
    "backend": ["", "reference"],
}
CPU_SETTINGS = {"threads": [1, 2], "library": ["blas", "onednn"]}
GPU_SETTINGS = {"precision": ["highest", "high"], "device": ["cuda:0", "cuda:1"]}


class Call:
    """One call's settings, as attributes, and its random inputs."""

    device, threads, library, precision = "cpu", 1, "blas", "highest"

    def __init__(self, settings):
        vars(self).update(settings)
        self.make, self.leaves = Maker(self.dtype, self.device), []

    def laid_out(self, shape, layout, dtype):
        *leading, width = shape
        make = partial(self.make, grad=False, dtype=dtype)
        if layout == "offset":
            return make(1 + torch.Size(shape).numel())[1:].view(shape)
        if layout == "transposed":
            return make(*shape[::-1]).permute(*reversed(range(len(shape))))
        return make(*leading, width + 16 * (layout == "rows apart"))[..., :width]

    def leaf(self, tensor, kind):
        if kind != self.frozen and torch.is_grad_enabled():
            self.leaves.append(tensor.requires_grad_())
        return tensor

    def parameter(self, *shape):
        return self.leaf(self.make(*shape, scale=0.2, grad=False), "parameters")

    def x(self, *shape):
        x = self.leaf(self.laid_out(shape or (2, self.tokens, WIDTH), self.layout, self.dtype), "x")
        return rms_norm(x, self.parameter(WIDTH)) if self.has_recipe and not shape else x

    def pair(self, *shape):
        return (first := self.x(*shape)), first if self.is_aliased else self.x(*shape)

    def biases(self, count):
        return tuple(self.make(WIDTH, grad=False) if self.has_bias else None for _ in range(count))

    def packed(self):
        if "GPTQ" in self.weight:
            return random_gptq(self.make, WIDTH, WIDTH, 4, 16, "exact", act_order=self.weight != "GPTQ")
        return random_codebook(self.make, WIDTH, WIDTH, 32, 0)

    def base(self):
        return DenseWeight(self.make(WIDTH, WIDTH, scale=0.2, grad=False)) if self.weight == "dense" else self.packed()

    def group(self):
        layers = [(self.parameter(RANK, WIDTH), self.parameter(WIDTH, RANK), 2.0, self.base()) for _ in range(3)]
        lora_as, lora_bs, _, weights = zip(*layers, strict=True)
        return Group(lora_as, lora_bs, (float(self.scale), 2.0, 2.0), weights), self.biases(3), (self.dropout, 0.0, 0.0)

    def run(self, op, seed):
        """The outputs, and then the gradients."""
        torch.manual_seed(seed)
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(torch.set_float32_matmul_precision, "highest")
            torch.set_num_threads(self.threads)
            torch.set_float32_matmul_precision(self.precision)
            stack.enter_context(mock.patch.dict("os.environ", {cpu.LIBRARY_VARIABLE: self.library}))
            stack.enter_context(use_backend(self.backend))
            with self.mode(), torch.autocast(self.device[:4], torch.bfloat16, self.autocast):
                outs = op(self)
            outs = list(outs) if isinstance(outs, tuple) else [outs]
            used = [out for out in outs[-1 if self.ignores_an_output else 0 :] if out.requires_grad]
            grads = [self.laid_out(out.shape, self.grad_layout, out.dtype) for out in used]
            return *outs, *(torch.autograd.grad(used, self.leaves, grads, allow_unused=True) if used else ())


def _rope(call):
    angles = [call.make(1 + call.is_other_form, call.tokens, 16, grad=False) for _ in range(2)]
    return rope_pair(*call.pair(2, 2, call.tokens, 16), *angles)


def _linears(call):
    weights = call.parameter(WIDTH, WIDTH), call.parameter(WIDTH, WIDTH)
    biases = call.parameter(WIDTH) if call.has_bias else None, call.biases(1)[0]
    return lean_linears(call.x(), weights[:1] * 2 if call.is_aliased else weights, biases)


OPS = {
    "rms_norm": lambda call: rms_norm(call.x(), call.parameter(WIDTH), offset=call.scale),
    "rope": _rope,
    # Adding 0 makes True an integer, since Triton's interpreter takes no bool for a number.
    "gated": lambda call: activate(*call.pair(), call.scale + 0, 0.1 * call.is_other_form),
    "gated_norm": lambda call: gated_norm(*call.pair(), call.parameter(WIDTH), 16, call.scale, call.is_other_form),
    "linears": _linears,
    "add_lora": lambda call: add_lora(
        *call.pair(), call.parameter(RANK, WIDTH), call.parameter(WIDTH, RANK), call.scale, dropout=call.dropout
    ),
    "projections": lambda call: project(call.x(), *call.group()),
    "lora_mlp": lambda call: lora_mlp(call.x(), *call.group(), GELU if call.is_other_form else SILU),
    "packed_linear": lambda call: packed_linear(call.x(), call.packed(), *call.biases(1)),
}


def check_random_calls(op, choices, seed, bases):
    """Each base is called until it has tapes. Then come its neighbours, in random order, which must not misuse them."""
    draw, replays = random.Random(seed), mock.Mock(wraps=tape.backends.note_calls)

    def compare(settings):
        values = draw.randrange(1 << 30)
        with mock.patch.object(tape.backends, "note_calls", replays):
            found = Call(settings).run(op, values)
        with mock.patch.object(tape, "_find_tape", return_value=None):
            expected = Call(settings).run(op, values)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True, msg=f"{settings}")

    usual = {name: values[0] for name, values in choices.items()}
    names = [name for name in choices if name != "threads"]  # two threads crawl on a busy machine
    for changes in [0, *[5] * (bases - 1)]:
        base = usual | {name: draw.choice(choices[name][1:]) for name in draw.sample(names, changes)}
        near = [base | {name: value} for name in choices for value in choices[name] if value is not base[name]]
        for settings in [base] * 3 + draw.sample(near, len(near)):
            compare(settings)
    assert replays.called


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("bases", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_on_a_cpu(monkeypatch, name, bases):
    monkeypatch.setattr("trainboost_kit.kernels.tensors._ONEDNN_LEAST_SIDE", 1)
    monkeypatch.setattr("trainboost_kit.kernels.tensors._ONEDNN_LEAST_WORK", 1)
    check_random_calls(OPS[name], SETTINGS | CPU_SETTINGS, f"{name}{bases}", bases)


@pytest.mark.slow
@pytest.mark.pretend_gpu(gpus=2)
@pytest.mark.filterwarnings("error:.*first-use check")
@pytest.mark.parametrize("name", OPS)
def test_on_the_simulated_gpu(name):
    check_random_calls(OPS[name], SETTINGS | GPU_SETTINGS, name, bases=1)
