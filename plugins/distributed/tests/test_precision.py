"""FSDP's mixed precision."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from trainboost_devtools.ranks import on_ranks
from trainboost_distributed import whole_parameters

NARROW = {"param_dtype": "bfloat16", "buffer_dtype": "bfloat16"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_computes_narrow_but_keeps_and_saves_full_precision(job, ranks):
    options = {**NARROW, "full_precision_modules": ["input_layernorm"]}
    made = job("fsdp", "deepseek_v3", sections={"fsdp": options}, config={"moe_intermediate_size": 24})
    made = made.but(optim="adamw_torch", learning_rate=1e-5, save_strategy="steps", save_steps=1)

    def run():
        trainer, _ = made.build()
        layer, seen = trainer.model.model.layers[1], set()

        def note(module, args):
            buffer = layer.mlp.gate.e_score_correction_bias
            seen.add((module is layer.input_layernorm, args[0].dtype, module.weight.dtype, buffer.dtype))

        for module in (layer.input_layernorm, layer.self_attn.o_proj):
            module.register_forward_pre_hook(note)
        trainer.train()  # its second step follows a checkpoint
        trainer.save_model()
        # Floats are cast on their way in.
        assert trainer.model(inputs_embeds=torch.randn(1, 3, 40)).logits.dtype == torch.bfloat16
        with whole_parameters(trainer.model):
            inspected = trainer.model.lm_head.weight.detach()
        return seen, {each.dtype for state in trainer.optimizer.state.values() for each in state.values()}, inspected

    seen, optimizer_dtypes, inspected = on_ranks(ranks, run)[-1]
    wide, narrow = torch.float32, torch.bfloat16
    assert seen == {(True, wide, wide, narrow), (False, narrow, narrow, narrow)}
    assert optimizer_dtypes == {wide}
    before, after = load_file(made.model / "model.safetensors"), made.saved()
    assert torch.equal(inspected, after["lm_head.weight"])
    # A step this small would vanish in bfloat16.
    assert 0 < (after["lm_head.weight"] - before["lm_head.weight"]).abs().max() < 3e-5
    buffer = "model.layers.1.mlp.gate.e_score_correction_bias"
    checkpoint = made.output / "checkpoint-1"
    assert torch.equal(after[buffer], before[buffer])
    assert torch.equal(torch.load(checkpoint / "optimizer.pt")["buffers"][buffer], before[buffer])
    assert {each.dtype for path in checkpoint.glob("shards/*") for each in load_file(path).values()} == {wide}


def test_rotary_frequencies_and_integer_buffers_are_never_cast(job):
    made = job("fsdp", sections={"fsdp": NARROW}, config={"max_position_embeddings": 1 << 17})
    tokens, positions = torch.arange(2, 22)[None], torch.arange(100_000, 100_020)[None]
    stock = AutoModelForCausalLM.from_pretrained(made.model)
    expected = stock.model.rotary_emb(torch.zeros(1), positions)

    def run():
        stock_init, tables = type(stock.model).__init__, []

        def with_a_counter(self, config):
            stock_init(self, config)
            self.register_buffer("counter", torch.tensor([100_001]), persistent=False)

        type(stock.model).__init__ = with_a_counter  # this rank's process only
        model = made.build()[0].model
        model.model.rotary_emb.register_forward_hook(lambda module, args, output: tables.extend(output))
        model(input_ids=tokens, position_ids=positions)
        return [table.float() for table in tables], model.model.counter.dtype

    tables, counter = on_ranks(2, run)[0]
    torch.testing.assert_close(tables, list(expected), rtol=0, atol=2**-8)
    assert counter == torch.int64


@pytest.mark.parametrize("layout", ["tensor", "pipeline", pytest.param("experts", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_autocast_reaches_every_layout(job, layout):
    made = job(layout, "mixtral" if layout == "experts" else "llama").but(bf16=True, max_steps=1)

    def run():
        trainer, seen = made.build()[0], set()
        for layer in trainer.model.model.layers:
            layer.self_attn.q_proj.register_forward_hook(lambda module, args, output: seen.add(output.dtype))
        trainer.train()
        return seen, trainer.state.log_history[0]

    stock = on_ranks(1, made.alone(2).run)[0].logs[0]
    for seen, log in on_ranks(2, run):
        assert seen == {torch.bfloat16}
        assert log["grad_norm"] == pytest.approx(stock["grad_norm"], rel=0.05)
