"""Under torch.compile, layers on packed weights run Q, K and V as one op, and the MLP as another."""

import pytest
import torch
from peft import get_peft_model
from torch._dynamo.testing import CompileCounterWithBackend

from trainboost import AccelerationFramework
from trainboost_kit.testing.models import enable_checkpointing, lora_config, tiny_model
from trainboost_kit.testing.parity import assert_parity, dense_twin, gradients, load_with

QUANTIZATIONS = {
    "nf4": {"bitsandbytes": {"double_quant": True}},
    "gptq": {"auto_gptq": {"from_quantized": False, "group_size": 16}},
}


def adapt(model):
    torch.manual_seed(0)
    return get_peft_model(model, lora_config()).train()


@pytest.mark.filterwarnings("ignore:Rounding")
@pytest.mark.parametrize(
    ("weights", "backend"), [("nf4", "aot_eager"), pytest.param("gptq", "inductor", marks=pytest.mark.slow)]
)
def test_both_blocks_run_and_gradients_equal_eager_stocks(tmp_path, weights, backend):
    torch.compiler.reset()
    tiny_model(num_hidden_layers=2).save_pretrained(tmp_path)
    config = {"plugins": {"peft": {"quantization": QUANTIZATIONS[weights]}, "training": {"fused_ops_and_kernels": {}}}}
    stock, framework = adapt(dense_twin(tmp_path, config)), AccelerationFramework(config)
    ours = adapt(load_with(tmp_path, framework))
    enable_checkpointing(ours)
    ours.enable_input_require_grads()
    framework.augmentation(ours)
    counter = CompileCounterWithBackend(backend)
    for layer in ours.get_base_model().model.layers:
        layer.compile(backend=counter, fullgraph=True)
    for length in (19, 23, 40):
        tokens = torch.randint(3, 50, (2, length))
        batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        assert_parity(gradients(ours, batch), gradients(stock, batch))
    assert counter.frame_count == 2  # for the first length, and for any other
    for graph in counter.graphs:
        code = graph.print_readable(print_output=False)
        calls = [code.count(f"trainboost.{name}_call.default") for name in ("lora_projections", "lora_mlp")]
        assert calls == [2, 1]
        assert "packed_product" not in code
    patches = framework.report()["FusedOpsPlugin"].patches
    assert (patches["lora"].backend, patches["gated_mlp"].backend) == ("native", "native")
