"""Under torch.compile, experts, their LoRA and 4-bit layers stay ours, in one graph for any length."""

from functools import partial

import pytest
import torch
from peft import get_peft_model
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from trainboost import AccelerationFramework
from trainboost_kit.testing.models import ADAPTATIONS, random_examples, tiny_model
from trainboost_kit.testing.parity import assert_parity, dense_twin, gradients, load_with, train_two_steps

MOE = {"training": {"moe": {"megablocks": {}}}}
QUANTIZATIONS = {
    "dense": {},
    "nf4": {"peft": {"quantization": {"bitsandbytes": {"double_quant": True}}}},
    "gptq": {"peft": {"quantization": {"auto_gptq": {"from_quantized": False, "group_size": 16}}}},
}
slow = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("ignore:Rounding")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def adapt(model, adaptation):
    torch.manual_seed(0)
    config = ADAPTATIONS[adaptation]()
    return (get_peft_model(model, config) if config else model).train()


@pytest.mark.parametrize(
    ("family", "weights", "adaptation", "checkpointing", "backend"),
    [
        ("mixtral", "nf4", "expert LoRA", True, "aot_eager"),
        pytest.param("mixtral", "dense", "expert LoRA", True, "inductor", marks=slow),
        pytest.param("granitemoe", "nf4", "expert LoRA", False, "inductor", marks=slow),
        pytest.param("gpt_oss", "gptq", "expert LoRA", True, "inductor", marks=slow),
        pytest.param("qwen3_moe", "dense", "full", False, "inductor", marks=slow),
        pytest.param("qwen3_moe", "dense", "attention LoRA", True, "aot_eager", marks=slow),
    ],
)
@pytest.mark.slow_where(weights="nf4")
def test_gradients_equal_eager_stocks(tmp_path, family, weights, adaptation, checkpointing, backend):
    tiny_model(family).save_pretrained(tmp_path)
    config = {"plugins": MOE | QUANTIZATIONS[weights]}
    stock, framework = adapt(dense_twin(tmp_path, config), adaptation), AccelerationFramework(config)
    ours, _ = framework.augmentation(load_with(tmp_path, framework), None, (None,))
    ours = adapt(ours, adaptation)  # after the plugins, as a trainer does it
    if checkpointing:  # not of whole layers: there, stock attention's hook for Hub kernels breaks the graph
        for block in (module for module in ours.modules() if "experts" in module._modules):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(ours, backend=counter, fullgraph=True)
    for length in (19, 23, 40, 31):
        tokens = torch.randint(3, 50, (2, length))
        batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        found = {name.removeprefix("_orig_mod."): grad for name, grad in gradients(compiled, batch).items()}
        assert_parity(found, gradients(stock, batch))
    assert counter.frame_count == 2  # for the first length, and for any other
    code = counter.graphs[-1].print_readable(print_output=False)
    assert "trainboost.experts" in code
    assert ("trainboost.packed_product" in code) == (weights != "dense")
    patches = framework.report()["MoePlugin"].patches
    assert len(patches) == 1 + (adaptation == "expert LoRA")
    assert all(each.active and each.backend == "native" and not each.fallbacks for each in patches.values())


def test_layers_that_are_compiled_one_by_one_share_their_graph():
    stock, ours = (adapt(tiny_model("mixtral"), "expert LoRA") for _ in range(2))
    AccelerationFramework({"plugins": MOE}).augmentation(ours)
    counter = CompileCounterWithBackend("eager")
    for layer in ours.model.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    for model in (stock, ours):
        model.enable_input_require_grads()  # so that the first layer's input is like the others'
    tokens = torch.randint(3, 50, (2, 19))
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert counter.frame_count == 1


@slow
def test_the_load_log_says_that_it_is_off():
    compiling = {"torch_compile": True, "torch_compile_backend": "eager"}
    with pytest.warns(match="expert_load.jsonl is not written"):
        train_two_steps(tiny_model("mixtral"), random_examples(), {"plugins": MOE}, **compiling)
