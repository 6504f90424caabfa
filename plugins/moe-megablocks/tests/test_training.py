import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from trainboost import PLUGIN_REGISTRATIONS, AccelerationFramework, TrainboostError
from trainboost_kit.kernels.tensors import IMPLEMENTATIONS
from trainboost_kit.patching.parity import relative_errors
from trainboost_kit.testing.models import ADAPTATIONS, MIXTURES, padded_batch, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, gradients, train_two_steps

MOE = {"plugins": {"training": {"moe": {"megablocks": {}}}}}
BATCH = padded_batch(random_examples(3))
expert_lora = ADAPTATIONS["expert LoRA"]


def adapted(family="mixtral", dtype=torch.float32, **lora):
    return get_peft_model(tiny_model(family, dtype=dtype), expert_lora(**lora))


def accelerate(model):
    framework = AccelerationFramework(MOE)
    framework.augmentation(model)
    return lambda: framework.report()["MoePlugin"].patches


@pytest.mark.parametrize("adaptation", ADAPTATIONS)
@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.one_each("family")
def test_updates_equal_stocks(family, adaptation):
    """The balancing loss is on wherever the family has one."""
    stock, ours = (
        train_two_steps(tiny_model(family), random_examples(), config, ADAPTATIONS[adaptation]())
        for config in (None, MOE)
    )
    assert_parity(ours.updates, stock.updates)
    assert ours.logs[0].get("aux_loss", 0) == pytest.approx(stock.logs[0].get("aux_loss", 0), rel=1e-5)
    assert "aux_loss" in stock.logs[0] or family == "deepseek_v3"
    patches = ours.report["MoePlugin"].patches
    assert list(patches) == ["experts", "expert_lora"][: 1 + (adaptation == "expert LoRA")]
    assert all(each.active and each.backend == "native" and not each.fallbacks for each in patches.values())


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.one_each("backend")
@pytest.mark.slow_where(backend="triton")
def test_every_back_end_gives_stocks_gradients(backend, family):
    report = accelerate(ours := adapted(family))
    assert_parity(gradients(ours, BATCH), gradients(adapted(family), BATCH))
    assert report()["experts"].backend == backend


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_in_bfloat16_the_error_is_stocks(weights):
    def build(dtype):  # every expert is chosen, so that rounding can't send a token elsewhere
        model = tiny_model("qwen3_moe", num_experts_per_tok=6).bfloat16().to(dtype)
        model.set_experts_implementation("eager")
        return get_peft_model(model, expert_lora())

    truth, stock, ours = gradients(build(torch.float64), BATCH), build(weights), build(weights)
    accelerate(ours)
    errors = [relative_errors(gradients(each, BATCH, autocast=torch.bfloat16), truth) for each in (ours, stock)]
    assert sum(errors[0].values()) <= 1.5 * sum(errors[1].values())


def test_w_plus_ba_is_never_built():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "trainboost":  # look inside our ops too
                with self:
                    return IMPLEMENTATIONS[func._schema.name](*args)
            out = func(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and not func.is_view:
                made.add(tuple(out.shape))
            return out

    for is_ours in (False, True):
        model, made = adapted(), set()
        if is_ours:
            accelerate(model)
        with Shapes():
            gradients(model, BATCH)
        assert bool(made & {(4, 104, 40), (4, 40, 104), (104, 40), (40, 104)}) != is_ours


@pytest.mark.parametrize(
    "lora", [{"use_rslora": True, "rank_pattern": {"down_proj": 3}}, {"target_parameters": ["down_proj"]}], ids=str
)
def test_several_adapters_switched_disabled_and_merged(lora):
    stock, ours = adapted("granitemoe", **lora), adapted("granitemoe", **lora)
    accelerate(ours)
    gradients(ours, BATCH)  # so that there are plans to outdate
    for model in (stock, ours):
        torch.manual_seed(1)
        model.add_adapter("other", expert_lora(r=2, **lora))
        model.base_model.set_adapter(["default", "other"])
    assert_parity(gradients(ours, BATCH), gradients(stock, BATCH))
    with stock.disable_adapter(), ours.disable_adapter():
        torch.testing.assert_close(ours(**BATCH).logits, stock(**BATCH).logits, rtol=1e-4, atol=1e-4)
    expected = stock(**BATCH).logits
    ours.merge_adapter()
    torch.testing.assert_close(ours(**BATCH).logits, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss"])
def test_twelve_experts_keep_their_order_through_a_save(family, tmp_path):
    tiny_model(family, num_local_experts=12).save_pretrained(tmp_path / "base")
    for name, peft_config in (("adapter", expert_lora()), ("whole", None)):
        run = train_two_steps(tmp_path / "base", random_examples(), MOE, peft_config)
        run.trainer.save_model(tmp_path / name)
        stock = AutoModelForCausalLM.from_pretrained(tmp_path / ("base" if peft_config else name))
        stock = PeftModel.from_pretrained(stock, tmp_path / name) if peft_config else stock
        torch.testing.assert_close(
            stock(**BATCH).logits, run.trainer.model.eval()(**BATCH).logits, rtol=1e-4, atol=1e-4
        )
    assert "trainboost" not in (tmp_path / "whole/config.json").read_text()


def test_generation_copies_and_other_models():
    ours, stock = adapted().eval(), adapted().eval()
    report = accelerate(ours)
    tokens = [each.generate(input_ids=BATCH["input_ids"][:1, :2], max_new_tokens=8) for each in (stock, ours)]
    assert torch.equal(*tokens)
    calls = report()["experts"].calls
    AutoModelForCausalLM.from_config(ours.config)(**BATCH)
    assert report()["experts"].calls == calls > 0
    twin = copy.deepcopy(ours)
    assert_parity(gradients(twin, BATCH), gradients(stock, BATCH))
    assert all(weight.grad is None for weight in ours.parameters())


def test_the_gate_is_probed_without_its_hub_kernel():
    def only_on_a_gpu(x):
        raise NotImplementedError

    model = tiny_model("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts.act_fn.forward = only_on_a_gpu
    assert len(accelerate(model)()["experts"].patched) == 2


@pytest.mark.parametrize(("activation", "is_patched"), [("gelu_pytorch_tanh", True), ("gelu", False), ("relu2", False)])
def test_another_gate_is_matched_or_left_alone(activation, is_patched):
    ours, stock = (get_peft_model(tiny_model("mixtral", hidden_act=activation), expert_lora()) for _ in range(2))
    report = accelerate(ours)
    assert_parity(gradients(ours, BATCH), gradients(stock, BATCH))
    assert (report()["experts"].active, len(report()["experts"].left)) == (is_patched, 0 if is_patched else 2)


def test_two_threads_inside_one_layer_each_keep_their_factors():
    stock, ours, barrier = adapted(), adapted(), threading.Barrier(2, timeout=20)
    accelerate(ours)
    stock_block, block = (model.model.model.layers[0].mlp for model in (stock, ours))
    block.experts.get_base_layer().register_forward_pre_hook(lambda *_: (barrier.wait(), None)[1])
    inputs = torch.randn(2, 1, 5, ours.config.hidden_size)
    with ThreadPoolExecutor(2) as pool:
        outs = list(pool.map(block, inputs))
    torch.testing.assert_close(outs, list(map(stock_block, inputs)), rtol=1e-4, atol=1e-4)


def test_lora_is_never_silently_dropped():
    accelerate(model := adapted())
    experts = model.model.model.layers[0].mlp.experts.get_base_layer()
    experts.forward = lambda *args: type(experts).forward.__wrapped__(experts, *args)
    with pytest.raises(TrainboostError, match="LoRA was lost"):
        model(**BATCH)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_each_layers_load_is_logged_once(tmp_path, monkeypatch, checkpointing):
    """Recomputation counts nothing twice."""
    model, chosen, seen = tiny_model("mixtral"), [], []
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, args, out: chosen.append(out[2].flatten()))
    monkeypatch.setattr("transformers.PrinterCallback.on_log", lambda *args, logs, **kwargs: seen.append(dict(logs)))
    (tmp_path / "expert_load.jsonl").write_text('{"step": 7, "tokens": {}}\n{"step": 8, "tok')
    run = train_two_steps(
        model, random_examples(), MOE, output_dir=str(tmp_path), activation_checkpointing=checkpointing
    )
    lines = [json.loads(line) for line in (tmp_path / "expert_load.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2]
    first_step = chosen[:4:2] if checkpointing else chosen[:2]
    assert lines[0]["tokens"]["model.layers.1.mlp.experts"] == torch.cat(first_step).bincount(minlength=4).tolist()
    worst = max(4 * max(counts) / sum(counts) for counts in lines[0]["tokens"].values())
    assert run.logs[0]["expert_imbalance"] == seen[0]["expert_imbalance"] == worst


def test_it_is_on_by_default_for_mixtures_only():
    for family in (*MIXTURES, "llama"):
        plugins = AccelerationFramework.from_defaults(tiny_model(family).config).active_plugins
        assert ("MoePlugin" in plugins) == (family in MIXTURES)


def test_options(monkeypatch):
    def build(name, **options):
        return AccelerationFramework({"plugins": {"training": {"moe": {name: options}}}})

    assert list(build("scattermoe", ep_degree=1).active_plugins) == ["MoePlugin"]
    alone = [entry for entry in PLUGIN_REGISTRATIONS if entry.plugin.__name__ == "MoePlugin"]
    monkeypatch.setattr("trainboost.discovery.registrations_for", lambda sections: alone)
    with pytest.raises(TrainboostError, match="needs the package trainboost-distributed"):
        build("megablocks", ep_degree=2)
    monkeypatch.setattr("trainboost_moe.plugin.find_spec", lambda name: None)
    with pytest.raises(TrainboostError, match="pip install 'stanford-stk"):
        build("megablocks", mlp_impl="sparse")


def test_the_report_names_llama_4s_experts_without_their_adapters():
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 52, "head_dim": 12}
    report = accelerate(get_peft_model(tiny_model("llama4_text", **sizes), expert_lora()))
    assert report()["experts"].patched == [f"model.layers.{index}.feed_forward.experts" for index in range(2)]
