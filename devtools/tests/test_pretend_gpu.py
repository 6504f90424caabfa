"""The simulated GPU must refuse what a GPU refuses, and count what a GPU would launch and wait for."""

import subprocess
import sys
import threading

import pytest
import torch

from trainboost_devtools.pretend_gpu import counting
from trainboost_devtools.ranks import RankFailure, on_ranks

WAITS = {
    "item": lambda x: x[0].item(),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: torch.tensor([1], device="cuda"),
    "nonzero": lambda x: x.nonzero(),
    "a mask as an index": lambda x: x[x > 1],
    "repeats of unknown sum": lambda x: x.repeat_interleave(x),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "a stream": lambda x: torch.cuda.current_stream().synchronize(),
}


@pytest.mark.pretend_gpu(gpus=2)
def test_devices_do_not_mix_and_backward_has_its_own_thread():
    first, threads = torch.ones(2, device="cuda", requires_grad=True), []
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            first + torch.ones(2, device=other)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        first.to("cuda:2")
    first.register_hook(lambda grad: threads.append(threading.get_ident()))
    (3 * first.to("cuda:1")).sum().backward()
    assert first.grad.tolist() == [3, 3]
    assert threads[0] != threading.get_ident()
    assert torch.empty(3, device="cuda").isnan().all()


@pytest.mark.pretend_gpu
def test_launches_and_waits_are_counted():
    x = torch.arange(4, device="cuda")
    for name, wait in WAITS.items():
        with counting() as counts:
            wait(x)
        assert [each.where for each in counts.waits] == [f"{__file__}:{wait.__code__.co_firstlineno}"], name
    with counting() as counts:
        (x.view(2, 2).t() + 1).to("cpu", non_blocking=True)
        x.repeat_interleave(x, output_size=6)
    assert not counts.waits
    query = torch.randn(1, 2, 3, 8, device="cuda")
    with counting() as counts:
        torch.nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
    assert counts.launches == 1


@pytest.mark.pretend_gpu
def test_flash_attention_equals_the_plain_one_and_keeps_its_limits():
    from torch.nn.attention.varlen import varlen_attn

    starts = torch.tensor([0, 3, 8], dtype=torch.int32, device="cuda")
    inputs = [torch.randn(8, 2, 8, device="cuda").half().requires_grad_() for _ in range(3)]
    mask = torch.block_diag(torch.ones(3, 3), torch.ones(5, 5)).tril().triu(-2).bool().cuda()
    plain = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(0, 1) for x in inputs), mask).transpose(0, 1)
    flash, upstream = varlen_attn(*inputs, starts, starts, 5, 5, window_size=(2, 0)), torch.randn_like(plain)
    results = [(out, *torch.autograd.grad(out, inputs, upstream)) for out in (flash, plain)]
    torch.testing.assert_close(*results, atol=1e-2, rtol=0)
    with pytest.raises(RuntimeError, match="fp16 and bf16"):
        varlen_attn(*(x.float() for x in inputs), starts, starts, 5, 5)


@pytest.mark.pretend_gpu(gpus=2)
def test_ranks_keep_nccls_rules():
    def total(device, dtype=torch.float32):
        values = torch.ones(2, device=device.format(torch.distributed.get_rank()), dtype=dtype)
        torch.distributed.all_reduce(values)
        return values.tolist()

    assert on_ranks(2, lambda: total("cuda:{}")) == [[2, 2]] * 2
    for problem, arguments in {"cpu": ["cpu"], "Duplicate": ["cuda:0"], "Short": ["cuda:{}", torch.int16]}.items():
        with pytest.raises(RankFailure, match=f"Error: .*{problem}"):
            on_ranks(2, lambda arguments=arguments: total(*arguments))


@pytest.mark.slow
@pytest.mark.pretend_gpu(gpus=3)
def test_a_child_process_inherits_the_machine():
    code = "import torch; print(torch.ones(1, device=torch.cuda.device_count() - 1).device)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "cuda:2\n"
