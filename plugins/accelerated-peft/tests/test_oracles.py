"""Against auto-gptq and gptqmodel themselves, which `scripts/test --all` installs."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from trainboost_kit.testing.models import lora_config, random_examples
from trainboost_kit.testing.parity import assert_parity, dense_twin, train_two_steps
from trainboost_peft.commands import quantize
from trainboost_peft.patches.gptq.layer import GptqLinear

pytestmark = pytest.mark.slow

ORACLES = Path(sys.prefix, "oracles")
OURS = {
    "2-bit": ["--bits", "2"],
    "3-bit": ["--bits", "3"],
    "4-bit": [],
    "8-bit": ["--bits", "8", "--group_size", "-1"],
    "symmetric": ["--sym", "--no-act_order"],
}


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("group_size", [-1, 32, 64])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_layers_that_auto_gptq_packed(monkeypatch, backend, bits, group_size, act_order):
    monkeypatch.syspath_prepend(ORACLES / "auto_gptq")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    torch.manual_seed(0)
    linear, theirs = torch.nn.Linear(96, 64), QuantLinear(bits, group_size, 96, 64, True, weight_dtype=torch.float32)
    solver = GPTQ(linear)
    solver.quantizer.configure(bits, perchannel=True, sym=False)
    solver.add_batch(torch.randn(300, 96) * torch.rand(96), None)
    theirs.pack(linear, *solver.fasterquant(group_size=group_size, actorder=act_order))
    tensors = {name: getattr(theirs, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    ours = GptqLinear(linear, torch.float32, tensors, bits, group_size, "less_one")
    theirs.bias = None
    assert torch.equal(ours.weight.clone(), theirs(torch.eye(96)).t())
    torch.testing.assert_close(ours.weight.clone(), linear.weight.data)


@pytest.mark.timeout(1200)
def test_checkpoints_go_both_ways_with_gptqmodel(saved, load, logits, section, tmp_path):
    dense = saved(hidden_size=64, intermediate_size=160, dtype=torch.float16)
    (tmp_path / "text.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=3000)))
    common = ["--model", str(dense), "--data", str(tmp_path / "text.txt"), "--max_length", "32", "--group_size", "64"]
    for name, flags in OURS.items():
        quantize.run([*common, *flags, "--output", str(tmp_path / "checkpoints" / name)])
    environment = {**os.environ, "PYTHONPATH": str(ORACLES / "gptqmodel"), "GPTQMODEL_CPU_WORKERS": "2"}
    command = [sys.executable, Path(__file__).with_name("gptqmodel_worker.py"), dense, tmp_path / "checkpoints"]
    done = subprocess.run(
        command, env={**environment, "HF_HUB_OFFLINE": "1"}, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]

    results = load_file(tmp_path / "checkpoints/results.safetensors")
    for name in (*OURS, "theirs"):
        model = load("auto_gptq", tmp_path / "checkpoints" / name)
        # gptqmodel computes in float16 only.
        assert (logits(model) - results[f"{name}.logits"]).norm() < 3e-3 * logits(model).norm(), name
        assert torch.equal(model.model.layers[1].mlp.down_proj.weight.half(), results[f"{name}.weight"]), name
    folder, config = tmp_path / "checkpoints/theirs", section("auto_gptq")
    stock = train_two_steps(dense_twin(folder, config), random_examples(), None, lora_config())
    assert_parity(train_two_steps(folder, random_examples(), config, lora_config()).updates, stock.updates)
