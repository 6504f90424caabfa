import pytest
import torch
from peft import get_peft_model

import trainboost_fused_ops as fused
from trainboost_kit.testing.models import lora_config, tiny_model

pytest.importorskip("triton")
from trainboost_devtools.full_size import GIB, llama_3_8b_step


@pytest.mark.parametrize(("checkpointing", "limit"), [(False, 29), (True, 17.2)])
@pytest.mark.slow
def test_computed_peak_at_llama_3_8bs_shape(fuse, checkpointing, limit):
    assert 16 < llama_3_8b_step(fuse, checkpointing=checkpointing).peak_bytes / GIB <= limit


@pytest.mark.slow
@pytest.mark.parametrize(("checkpointing", "peak"), [(False, 47.6), (True, 22.05)])
def test_the_same_method_gives_stocks_known_peak(checkpointing, peak):
    assert llama_3_8b_step(checkpointing=checkpointing).peak_bytes / GIB == pytest.approx(peak, abs=0.05)


@pytest.mark.parametrize("lora", [True, False])
def test_normed_inputs_and_the_gated_product_are_not_stored(fuse, lora):
    model = get_peft_model(tiny_model(), lora_config()) if lora else tiny_model()
    fuse(model)
    cheap, stored = [], []
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "up_proj", "down_proj")):
            module.register_forward_pre_hook(lambda module, args: cheap.append(args[0]))
    ids = torch.arange(2, 12)[None]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: stored.append(x) or x, lambda x: x):
        model(input_ids=ids, labels=ids)
    assert len(cheap) == 6
    assert not {x.data_ptr() for x in cheap} & {x.untyped_storage().data_ptr() for x in stored}


def test_an_input_changed_in_place_is_stored_after_all():
    x, lora_a, lora_b = torch.randn(3, 4), torch.randn(2, 4, requires_grad=True), torch.randn(5, 2)
    normed = fused.rms_norm(x, torch.ones(4))
    normed += 1
    fused.add_lora(torch.zeros(3, 5), normed, lora_a, lora_b).sum().backward()
    torch.testing.assert_close(lora_a.grad, torch.autograd.grad((normed @ lora_a.t() @ lora_b.t()).sum(), lora_a)[0])
