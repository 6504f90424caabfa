import copy
import io
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from accelerate import cpu_offload
from peft import get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.t5.modeling_t5 import T5LayerNorm

from trainboost import AccelerationFramework, ConfigurationError, PatchRecord
from trainboost_fused_ops.patches.norm import NormPatch
from trainboost_kit.patching.patches import Patch, apply_patch
from trainboost_kit.testing.models import lora_config, padded_batch, random_examples, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import assert_parity, gradients, train_two_steps

BATCH = padded_batch(random_examples(3))
LAYER = tiny_model().model.layers[0]


class CentredNorm(type(LAYER.input_layernorm)):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class HalfOffsetNorm(type(LAYER.input_layernorm)):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.variance_epsilon) * (0.5 + self.weight)


class OutsideEpsilonNorm(type(LAYER.input_layernorm)):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon) * self.weight


class DetachedNorm(type(LAYER.input_layernorm)):
    def forward(self, x):
        return x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + self.variance_epsilon) * self.weight


class MultipliedMLP(type(LAYER.mlp)):
    def forward(self, x):
        return self.down_proj(self.act_fn(1.01 * self.gate_proj(x)) * self.up_proj(x))


class ClampedMLP(type(LAYER.mlp)):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=10)) * self.up_proj(x))


class ExactGeluMLP(type(LAYER.mlp)):
    def forward(self, x):
        return self.down_proj(nn.functional.gelu(self.gate_proj(x)) * self.up_proj(x))


class DroppingMLP(type(LAYER.mlp)):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.3, self.training)


@pytest.mark.parametrize(
    "kind",
    [
        CentredNorm,
        HalfOffsetNorm,
        OutsideEpsilonNorm,
        DetachedNorm,
        MultipliedMLP,
        ClampedMLP,
        ExactGeluMLP,
        DroppingMLP,
    ],
)
def test_look_alikes_are_left_alone_and_reported(fuse, kind):
    """A module that only resembles a known one stays stock, and doesn't count as active."""
    patch, name = ("gated_mlp", "mlp") if "MLP" in kind.__name__ else ("rms_norm", "input_layernorm")
    stock, ours = tiny_model(), tiny_model()
    for model in (stock, ours):
        getattr(model.model.layers[0], name).__class__ = kind
    records = fuse(ours.eval())
    assert_parity(gradients(ours.train(), BATCH), gradients(stock, BATCH))
    assert list(records()[patch].left) == [f"model.layers.0.{name}"]


@pytest.mark.parametrize(("family", "fused"), [("cohere", False), ("gpt_oss", True), ("gpt_neox", True)])
def test_coheres_rotary_is_left_and_half_width_and_partial_ones_are_matched(fuse, family, fused):
    model = tiny_model(family)
    records = fuse(model)
    model(**BATCH)
    assert (records()["rope"].active, bool(records()["rope"].left)) == (fused, not fused)


def test_a_model_with_nothing_to_match_says_so(fuse):
    model = tiny_model("gpt2")
    records = fuse(model)
    assert "never ran" in str(records()["lm_head"])
    model(**BATCH)
    assert [name for name, record in records().items() if record.active] == ["lm_head", "gelu"]
    assert "matched nothing" in str(records()["rope"])


def test_other_models_and_the_random_stream_are_untouched(fuse):
    model, bystander = tiny_model(), tiny_model()
    state = torch.get_rng_state()
    records = fuse(model)
    assert torch.equal(state, torch.get_rng_state())
    assert "trainboost" not in str(graph_nodes(bystander(**BATCH).loss))
    assert not any(record.active for record in records().values())


def graph_nodes(tensor):
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return {node.name() for node in seen}


def test_the_fused_ops_are_really_in_the_graph(fuse):
    model = get_peft_model(tiny_model(), lora_config())
    fuse(model)
    nodes = str(graph_nodes(model(**BATCH).loss))
    for op in ("rms_norm", "rope", "linear_log_probs", "lora_projections", "lora_mlp"):
        assert f"trainboost_{op}_" in nodes
    fuse(model := tiny_model())
    assert "trainboost_gated_" in str(graph_nodes(model(**BATCH).loss))


def test_every_weight_and_name_is_kept(fuse):
    model = get_peft_model(tiny_model("qwen2"), lora_config(modules_to_save=["norm"]))
    before, text = dict(model.state_dict(keep_vars=True)), str(model)
    fuse(model)
    fuse(model)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    assert str(model) == text


def test_modules_to_save_train_as_in_stock(config):
    stock, ours = (
        train_two_steps(
            tiny_model(), random_examples(), each, lora_config(modules_to_save=["lm_head", "input_layernorm"])
        )
        for each in (None, config)
    )
    assert_parity(ours.updates, stock.updates)
    assert sum("modules_to_save" in name for name in ours.updates) == 3
    records = ours.report["FusedOpsPlugin"].patches
    assert (records["lm_head"].calls, records["rms_norm"].calls) == (4, 20)


def test_unknown_arguments_are_passed_on(fuse):

    class GatedNorm(type(LAYER.input_layernorm)):
        def forward(self, x, gate=1):
            return super().forward(x) * gate

    model, seen, x = tiny_model(), {}, torch.randn(2, 40)
    model.model.norm.__class__ = GatedNorm
    fuse(model)
    torch.testing.assert_close(model.model.norm(x, gate=3), 3 * model.model.norm(x))
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda module, args, kwargs: seen.update(kwargs), with_kwargs=True)
    assert len(model(**BATCH, novelty=7, output_hidden_states=True).hidden_states) == 3
    assert seen["novelty"] == 7


def test_somebody_elses_forward_is_kept(fuse):
    model = tiny_model()
    model.model.norm.forward = lambda x: x
    assert "replaced its forward" in fuse(model)()["rms_norm"].left["model.norm"]


def test_patches_outlive_transformers_resetting_its_kernels(fuse, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    records = fuse(model)
    for mode in (True, False, True):
        model.train(mode)(**BATCH)
    assert records()["rms_norm"].calls == 3 * 5


def test_offloaded_weights_are_loaded_before_a_patch_runs(fuse):
    expected = tiny_model()(**BATCH).loss
    model = cpu_offload(tiny_model(), execution_device="cpu")
    records = fuse(model)
    torch.testing.assert_close(model(**BATCH).loss, expected)
    assert records()["lm_head"].active
    assert records()["rms_norm"].active


def pickled(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_uses_its_own_weights(fuse, duplicate):
    model = tiny_model()
    fuse(model)
    twin = duplicate(model)
    twin.load_state_dict(tiny_model(seed=1).state_dict())
    assert_parity(gradients(twin, BATCH), gradients(tiny_model(seed=1), BATCH))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_generation_is_unchanged(fuse):
    model, inputs = tiny_model("gemma2").eval(), {"input_ids": BATCH["input_ids"][:1, :4], "max_new_tokens": 10}
    expected = model.generate(**inputs)
    fuse(model)
    with torch.inference_mode():
        assert torch.equal(model.generate(**inputs), expected)


def test_data_parallel_is_refused(config):
    with pytest.raises(ConfigurationError, match="torchrun"):
        AccelerationFramework(config).augmentation(tiny_model(), SimpleNamespace(n_gpu=2))


RELOAD = """
import sys
sys.modules.update(trainboost=None, trainboost_fused_ops=None)
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

full = AutoModelForCausalLM.from_pretrained("full")
assert full.lm_head.weight is full.model.embed_tokens.weight
adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "lora")
for name, model in (("full", full), ("lora", adapted)):
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], return_tensors="pt")
    torch.testing.assert_close(model(**inputs).logits, torch.load(f"{name}.pt"), rtol=1e-4, atol=1e-4)
"""


@pytest.mark.slow
def test_what_is_saved_opens_without_trainboost(config, tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path / "base")
    inputs = tiny_tokenizer().apply_chat_template([{"role": "user", "content": "hi"}], return_tensors="pt")
    for name, adapter in (("full", None), ("lora", lora_config())):
        trainer = train_two_steps(tiny_model("qwen2"), random_examples(), config, adapter).trainer
        trainer.save_model(tmp_path / name)
        torch.save(trainer.model.eval()(**inputs).logits.detach(), tmp_path / f"{name}.pt")
    subprocess.run([sys.executable, "-c", RELOAD], cwd=tmp_path, check=True)


def test_changes_after_patching_are_noticed(fuse):
    stock, ours = tiny_model("gemma2"), tiny_model("gemma2")
    records = fuse(ours)
    for model in (stock, ours):
        model.config.final_logit_softcapping = None
        model.model.layers[0].mlp.act_fn = nn.ReLU()
    assert_parity(gradients(ours, BATCH), gradients(stock, BATCH))
    assert (records()["lm_head"].calls, records()["gated_mlp"].calls) == (1, 1)


def test_another_plugins_patch_on_the_activation_is_not_skipped():
    class Doubling(Patch):
        @classmethod
        def matches(cls, module):
            return "SiLU" in type(module).__name__

        def forward(self, x):
            return 2 * self.stock(x)

    stock, ours, record = tiny_model(), tiny_model(), PatchRecord("doubling")
    AccelerationFramework({"plugins": {"training": {"fused_ops_and_kernels": {}}}}).augmentation(ours)
    for model in (stock, ours):
        apply_patch(model, Doubling, record)
    batch = padded_batch(random_examples(3))
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert record.calls == 4


@pytest.mark.parametrize("weight", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_t5s_norm_keeps_its_choice_of_dtype(weight, dtype):
    """In float16, T5 keeps one layer of each MLP in float32, and the next norm narrows its output again."""
    norm, record, x = T5LayerNorm(8).to(weight), PatchRecord("rms_norm"), torch.randn(3, 8).to(dtype)
    expected = norm(x)
    apply_patch(norm, NormPatch, record)
    torch.testing.assert_close(norm(x), expected, rtol=2e-3, atol=0)
    assert record.calls == 1
