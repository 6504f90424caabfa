"""A streamed model gives what the resident one gives."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from trainboost import TrainboostError
from trainboost_kit.models.weights_files import WeightsFile, read_entries
from trainboost_kit.testing.models import FAMILIES, MIXTURES, OTHER_DECODERS, padded_batch, random_examples
from trainboost_kit.testing.products import emulated_products
from trainboost_streaming.ops.tensor import StreamedTensor


def resident(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def prompts(count=3):
    return {key: value for key, value in padded_batch(random_examples(count), "left").items() if key != "labels"}


@pytest.mark.parametrize("family", [*FAMILIES | MIXTURES | OTHER_DECODERS, "falcon", "opt"])
def test_greedy_tokens_and_logits_equal_the_resident_models(family, checkpoint, streamed):
    extra = {"falcon": {}, "opt": {"ffn_dim": 52, "word_embed_proj_dim": 40}}.get(family, {})
    folder = checkpoint(family, **extra)
    model, records = streamed(folder)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, stock = (each.generate(**prompts(), **options) for each in (model, resident(folder)))
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, atol=1e-4, rtol=1e-4)
    matrices = [each for name, each in model.named_parameters() if name.endswith("weight") and each.ndim == 2]
    assert all(isinstance(each, StreamedTensor) for each in matrices)
    assert records()["streamed_weights"].active
    assert not records()["streamed_weights"].fallbacks
    assert "resident_weights" not in records()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_scoring_works_in_every_mode(mode, checkpoint, streamed):
    (model, records), batch = streamed(checkpoint()), padded_batch(random_examples(3))
    with mode():
        torch.testing.assert_close(model(**batch).loss, resident(checkpoint())(**batch).loss)
    assert not records()["streamed_weights"].fallbacks


@pytest.mark.parametrize("bfloat16_method", ["int16"], indirect=True)
def test_no_product_is_emulated_without_any_other_plugin(checkpoint, streamed, bfloat16_method):
    model, records = streamed(checkpoint("gpt_oss"), torch.bfloat16)
    model(**prompts())  # the first call also compares attention with stock's, on a few tokens
    with emulated_products() as emulated:
        model.generate(**prompts(), max_new_tokens=2)
    assert not emulated
    assert records()["cpu_products"].active


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.float32, torch.float32), (torch.float32, torch.bfloat16), (torch.float16, "auto")]
)
@pytest.mark.parametrize("bfloat16_method", ["native"], indirect=True)  # stock's own products
def test_weights_round_as_a_resident_load_rounds_them(stored, dtype, checkpoint, streamed, bfloat16_method):
    folder = checkpoint(dtype=stored)
    ours, stock = streamed(folder, dtype)[0], resident(folder, dtype)
    assert ours.dtype == stock.dtype
    torch.testing.assert_close(ours(**prompts()).logits, stock(**prompts()).logits, atol=0.05, rtol=0.02)
    ours, stock = ours.float(), stock.float()
    assert isinstance(ours.lm_head.weight, StreamedTensor)
    assert all(torch.equal(a.clone(), b) for a, b in zip(ours.parameters(), stock.parameters(), strict=True))


def test_a_stored_head_that_is_tied_is_never_read_whole(checkpoint, streamed, tmp_path):
    from safetensors.torch import save_file

    stock = resident(checkpoint("qwen2"))
    stock.config.save_pretrained(tmp_path)
    save_file({key: value.clone() for key, value in stock.state_dict().items()}, tmp_path / "model.safetensors")
    model = streamed(tmp_path)[0]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model(**prompts()).logits, stock(**prompts()).logits, atol=1e-4, rtol=1e-4)


def test_only_the_routed_experts_and_the_prompts_embeddings_are_read(checkpoint, streamed, monkeypatch):
    folder = checkpoint("mixtral", num_local_experts=12)
    model, reads, read_into = streamed(folder)[0], [], WeightsFile.read_into

    def spy(file, offset, buffer):
        reads.append((file.path, offset, len(buffer)))
        read_into(file, offset, buffer)

    def bytes_read(span):
        return sum(size for path, at, size in reads if path == span.file.path and 0 <= at - span.offset < span.size)

    model(torch.tensor([[5]]))  # what the prefetcher learns from this mustn't lead it to this token's experts
    monkeypatch.setattr(WeightsFile, "read_into", spy)
    logits = model(torch.tensor([[77]]), output_router_logits=True).router_logits
    entries = read_entries(str(folder))
    touched = {
        tuple(map(int, key.split(".")[2:6:3]))
        for key in entries
        if ".experts." in key and bytes_read(entries[key].span)
    }
    assert touched == {(layer, expert) for layer in (0, 1) for expert in logits[layer].topk(2).indices[0].tolist()}
    assert bytes_read(entries["model.embed_tokens.weight"].span) == 40 * 2


class Squares(TorchDispatchMode):
    """The most floats in any tensor with a dimension for queries and one for keys."""

    def __init__(self, length):
        super().__init__()
        self.length, self.largest = length, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and out.is_floating_point() and out.ndim == 4 and out.shape[-1] >= self.length:
            self.largest = max(self.largest, out.numel())
        return out


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_attention_never_holds_all_the_scores(family, padded, checkpoint, streamed, monkeypatch):
    monkeypatch.setattr("trainboost_streaming.patches.attention.SCORE_BYTES", 4 * 12_000)
    ids = torch.randint(2, 131, (2, 157), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "attention_mask": (torch.arange(157) < torch.tensor([[157], [157 - 9 * padded]])).long()}
    model, records = streamed(checkpoint(family))
    with torch.no_grad(), Squares(157) as squares:
        logits = model(**batch).logits
    torch.testing.assert_close(logits, resident(checkpoint(family))(**batch).logits, atol=1e-4, rtol=1e-4)
    assert squares.largest < 157 * 157
    assert records()["bounded_attention"].active


@pytest.mark.parametrize("calls_previous", [False, True])
def test_replaced_forwards_hold_no_more_scores(calls_previous, checkpoint, streamed, monkeypatch):
    monkeypatch.setattr("trainboost_streaming.patches.attention.SCORE_BYTES", 4 * 12_000)
    ids = torch.randint(2, 131, (2, 157), generator=torch.Generator().manual_seed(0))
    (model, records), stock = streamed(checkpoint()), resident(checkpoint())
    for each in (model, stock):
        each.set_attn_implementation("eager")
    for module in (model.model, model.model.layers[1].self_attn):
        module.forward = partial(module.forward) if calls_previous else partial(type(module).forward, module)
    model(ids[:, :9])  # the first call finds them, but by then the backbone's own has been chosen
    with torch.no_grad(), Squares(157) as squares:
        logits = model(ids).logits
    torch.testing.assert_close(logits, stock(ids).logits, atol=1e-4, rtol=1e-4)
    assert squares.largest < 157 * 157
    assert records()["bounded_attention"].active


def test_an_unknown_op_reads_the_weight_whole_and_says_so(checkpoint, streamed):
    model, records = streamed(checkpoint())
    stock = resident(checkpoint()).lm_head.weight
    assert torch.equal(model.lm_head.weight[3:90:2, 5:] * 2, stock[3:90:2, 5:] * 2)
    assert records()["streamed_weights"].fallbacks == {"aten.mul read a weight whole": 1}


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model, folder: model.lm_head.weight.mul_(2),
        lambda model, folder: model.lm_head.weight.data[0].zero_(),
        lambda model, folder: setattr(model.lm_head.weight, "data", torch.zeros(131, 40)),
        lambda model, folder: model.to("meta"),
        lambda model, folder: model.save_pretrained(folder),
        lambda model, folder: torch.save(model.state_dict(), folder / "weights.pt"),
    ],
)
def test_a_change_that_would_be_lost_is_refused(misuse, checkpoint, streamed, tmp_path):
    with pytest.raises(TrainboostError, match="stream"):
        misuse(streamed(checkpoint())[0], tmp_path)


def test_a_token_outside_the_vocabulary_reads_no_other_tensor(checkpoint, streamed):
    with pytest.raises(IndexError, match="from 0 to 130"):
        streamed(checkpoint())[0](torch.tensor([[131]]))


def test_attention_that_blocks_would_change_is_left_stock(checkpoint, streamed, monkeypatch):
    from trainboost_streaming.patches import attention

    stock = attention._in_blocks
    monkeypatch.setattr(attention, "_in_blocks", lambda *args: (1.1 * stock(*args)[0], None))
    (model, records), ids = streamed(checkpoint()), torch.arange(3, 20)[None]
    expected = AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)(ids).logits
    torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-4)
    assert "change its outputs" in records()["bounded_attention"].left[""]
