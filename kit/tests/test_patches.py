"""Several patches on one module."""

import pytest
import torch
from torch import nn

from trainboost import PatchRecord
from trainboost_kit.patching.patches import Patch, apply_patch, installed_patch, is_plain_linear


class OnLinear(Patch):
    @classmethod
    def matches(cls, module):
        return isinstance(module, nn.Linear)


class Double(OnLinear):
    def forward(self, x):
        return 2 * self.stock(x)


class AddOne(OnLinear):
    def forward(self, x):
        return self.stock(x) + 1


class Own(OnLinear):
    replaces = True

    def forward(self, x):
        return x @ self.module.weight.t() + self.module.bias


class Rival(OnLinear):
    replaces = True


def patched(*kinds):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 2)), torch.randn(4, 3)
    stock, records = model(x), [PatchRecord(kind.__name__) for kind in kinds]
    for kind, record in zip(kinds, records, strict=True):
        apply_patch(model, kind, record)
    return model, model(x), stock, records


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ((Double, AddOne), lambda y: 2 * y + 1),
        ((AddOne, Double), lambda y: 2 * (y + 1)),
        ((Own, Double), lambda y: 2 * y),
        ((Double, AddOne, Own), lambda y: 2 * y + 1),
    ],
)
def test_a_later_patch_goes_around_an_earlier_one_and_each_runs(kinds, expected):
    model, ours, stock, records = patched(*kinds)
    torch.testing.assert_close(ours, expected(stock))
    assert [record.calls for record in records] == [1] * len(kinds)
    assert all(isinstance(installed_patch(model[0], kind), kind) for kind in kinds)
    assert not is_plain_linear(model[0])  # so no fused block reads its weight past these patches


def test_patching_again_adds_nothing():
    _, ours, stock, _ = patched(Double, AddOne, Double)
    torch.testing.assert_close(ours, 2 * stock + 1)


def test_only_one_patch_may_do_the_modules_work():
    _, ours, stock, (own, rival) = patched(Own, Rival)
    torch.testing.assert_close(ours, stock)
    assert (own.calls, list(rival.left)) == (1, ["0"])
