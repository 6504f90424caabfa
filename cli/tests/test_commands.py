"""verify, bench, generate and plugins."""

import json
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from trainboost import PLUGIN_REGISTRATIONS, AccelerationPlugin, PatchRecord
from trainboost_cli.commands import bench
from trainboost_cli.commands.bench_worker import needed_flops
from trainboost_kit.testing.models import lora_config, tiny_model


@pytest.mark.parametrize("flags", [[], ["--use_peft"], ["--use_peft", "--bf16"], ["--dtype", "auto"]], ids=str)
@pytest.mark.one_each
def test_verify_passes_and_leaves_nothing_behind(cli, job, flags):
    status, out, _ = cli("verify", *job, *flags)
    assert status == 0, out
    assert "lm_head: 1 module, ran 1 time " in out
    assert "merging: 1 module, ran 1 time\n" in out  # the two batches, in one pass
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("skew", "calls", "message"), [(1.02, 1, "lora_A"), (1, 0, "no patch ran")])
def test_verify_fails_on_one_wrong_gradient_or_an_idle_plugin(cli, job, skew, calls, message):
    class Skewed(AccelerationPlugin):
        def prepare(self, trainer):
            # With B left at zero, as PEFT starts it, A's gradient would be zero and this would pass.
            weight = next(p for name, p in trainer.model.named_parameters() if "v_proj.lora_A" in name)
            weight.register_hook(lambda grad: grad * skew)

        def report(self):
            return [PatchRecord("skew", patched=["layer"], calls=calls)]

    AccelerationPlugin.register_plugin(Skewed, ["skewed"])
    Path("accel.yaml").write_text("plugins: {skewed: {}}")
    try:
        status, out, _ = cli("verify", *job, "--use_peft", "--accel", "accel.yaml")
    finally:
        PLUGIN_REGISTRATIONS[:] = [entry for entry in PLUGIN_REGISTRATIONS if entry.plugin is not Skewed]
    assert status == 1
    assert "FAILED" in out
    assert message in out


def test_verify_leaves_out_what_changes_the_batches_or_needs_ranks(cli, job):
    pytest.importorskip("trainboost_distributed")  # it needs a newer torch than the command does
    sections = (
        "attention: {padding_free: {}}, dataloader: {multipack: {}}, distributed: {fsdp: {}, tensor_parallel: {}}"
    )
    Path("accel.yaml").write_text(f"plugins: {{training: {{{sections}}}}}")
    status, _, error = cli("verify", *job, "--accel", "accel.yaml")
    assert status == 0
    assert "leaves out: fsdp, tensor_parallel, multipack" in error


@pytest.mark.slow
def test_bench_races_real_processes_on_the_same_real_tokens(cli, job, data):
    race = ["--steps", 3, "--rounds", 1, "--only", "stock-padding-free", "trainboost", "--also", "bad=--lora_rr 1"]
    status, out, _ = cli("bench", *job, *race, "--json", "--train_sampling_strategy", "sequential")
    assert status == 0
    results = json.loads(out)
    stock, ours, bad = results["contenders"].values()
    rows = [json.loads(line) for line in data.read_text().splitlines()][3:]
    assert (
        stock["tokens"] == ours["tokens"] == sum(len(turn[0]["content"]) + 3 for row in rows for turn in row.values())
    )
    assert ours["loss"] == pytest.approx(stock["loss"], rel=1e-4)
    assert ours["report"]["FusedOpsPlugin"]["patches"]["lm_head"]["calls"] == 4
    assert (results["best_stock"], stock["speedup"]) == ("stock-padding-free", 1)
    assert "--lora_r" in bad["error"]
    assert "bad failed" in bench.table(results)


def test_rounds_interleave_and_the_best_stock_is_the_baseline(cli, job, monkeypatch):
    order, seconds = [], iter([10, 5, 2, 4, 5, 10, 10, 4, 2.5])

    def run_once(argv):
        order.append(argv[-1])
        facts = {
            "steps": 1,
            "tokens": 100,
            "flops": 1e9,
            "ceiling_flops": 1e9,
            "peak_bytes": 2e9,
            "loss": 1,
            "report": {},
        }
        facts |= {"precision": "bfloat16", "ceiling_flops": 2e9} if argv[-1] == "c" else {"precision": "float32"}
        return {**facts, "seconds": next(seconds), "is_stock": argv[-1] != "c", "machine": "a machine"}

    monkeypatch.setattr(bench, "_run_once", run_once)
    _, out, _ = cli("bench", *job, "--also", "slow=a", "--also", "fast=b", "--also", "ours=c", "--only")
    assert "".join(order) == "abccbaabc"
    assert " ".join(out.splitlines()[3].split()) == "ours bfloat16 40.0 25.0-50.0 2.00x 2.00 GB 20% 1.0000"
    assert "ceiling: 1 GFLOP/s in float32, 2 GFLOP/s in bfloat16." in out
    assert "Best stock: fast" in out


@pytest.mark.parametrize("lora", [False, True])
def test_the_needed_products_are_those_that_stock_does(lora):
    model = get_peft_model(tiny_model(), lora_config()) if lora else tiny_model()
    embeddings = torch.randn(1, 9, 40, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=embeddings).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    assert 9 * sum(needed_flops(model)) == counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]


def test_generate_samples_repeatably(cli, model):
    flags = ["generate", "--model", model, "--prompt", "hi", "--max_new_tokens", 12, "--temperature", 1]
    assert cli(*flags)[1] == cli(*flags)[1] != cli(*flags, "--seed", 1)[1]
    assert "no prompt" in cli("generate", "--model", model, "--prompt", " ")[2]


def test_plugins_lists_options_and_back_ends(cli):
    status, out, _ = cli("plugins")
    assert status == 0
    for text in (
        "trainboost-fused-ops",
        "section: training.fused_ops_and_kernels",
        "fast_mlp: true",
        "native back end: ready",
    ):
        assert text in out
    assert "FusedOpsPlugin" in [plugin["name"] for plugin in json.loads(cli("plugins", "--json")[1])]


@pytest.mark.parametrize(
    ("cuda", "variant"), [(None, "cpu"), ("11.8", "cpu"), ("12.6", "cu126"), ("12.9", "cu128"), ("13.2", "cu130")]
)
def test_plugins_names_the_install_line_for_this_torch(cli, monkeypatch, cuda, variant):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr("trainboost_cli.commands.plugins.installed_plugins", list)
    monkeypatch.setenv("TRAINBOOST_INDEX", "file:///index/")
    assert f'--index-url "file:///index/{variant}" trainboost trainboost-kit trainboost-cli' in cli("plugins")[1]
