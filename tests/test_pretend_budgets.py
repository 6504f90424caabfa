"""Launches and host waits of a trainer's step on a simulated GPU. A small model's speed depends on little else."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest
from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from trainboost import AccelerationFramework
from trainboost_devtools.pretend_gpu import counting
from trainboost_kit.kernels import first_use
from trainboost_kit.testing.models import (
    ADAPTATIONS,
    MIXTURES,
    lora_config,
    random_examples,
    tiny_model,
    tiny_tokenizer,
)
from trainboost_kit.testing.parity import two_steps

slow = partial(pytest.param, marks=pytest.mark.slow)
pytestmark = [
    pytest.mark.pretend_gpu(triton="stub"),
    pytest.mark.usefixtures("stubs_allowed"),
    pytest.mark.filterwarnings("error:.*first-use check"),
]

NF4 = {"peft": {"quantization": {"bitsandbytes": {}}}}
JOBS = {
    "dense LoRA": ("llama", lora_config, {}),
    "dense LoRA with dropout": ("llama", partial(lora_config, lora_dropout=0.05), {}),
    "full": ("llama", ADAPTATIONS["full"], {}),
    "NF4": ("llama", lora_config, NF4),
    "Gemma 2": ("gemma2", lora_config, {}),
    "gpt-oss": ("gpt_oss", ADAPTATIONS["attention LoRA"], {}),
    "MoE": ("mixtral", ADAPTATIONS["expert LoRA"], {}),
    "4-bit MoE": ("mixtral", ADAPTATIONS["attention LoRA"], NF4),
}
# The most launches in a step: for each layer, and outside the layers. Lower a count when a change saves some.
LAUNCHES = {
    "dense LoRA": (77, 121),
    "dense LoRA with dropout": (84, 121),
    "full": (127, 141),
    "NF4": (105, 117),
    "Gemma 2": (81, 125),
    "gpt-oss": (108, 142),
    "MoE": (135, 143),
    "4-bit MoE": (132, 139),
}
QUICK = ("dense LoRA", "4-bit MoE")
each_job = pytest.mark.parametrize("job", [job if job in QUICK else slow(job) for job in JOBS])


class LastStep(TrainerCallback):
    """Counts from the end of one step to the end of the next, so the batch's way to the device is included."""

    def __init__(self):
        self._open, self.counts = ExitStack(), None

    def on_step_end(self, args, state, *unused, **kwargs):
        self._open.close()
        if state.global_step < state.max_steps:
            self.counts = self._open.enter_context(counting())


def train(folder, job, layers=2, is_stock=False, rows=None, **arguments):
    """The last step's counts. Unless `rows` are given, each step has the same batch, so the last checks no kernel."""
    family, adapter, quantization = JOBS[job]
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * (layers // 2)}
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_hidden_layers": layers}
    model = tiny_model(family, **sizes, **(kinds if family in ("gemma2", "gpt_oss") else {}))
    sections = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
    sections |= {"moe": {"megablocks": {}}} if family in MIXTURES else {}
    framework, adapter = AccelerationFramework({"plugins": {"training": sections, **quantization}}), adapter()
    if quantization and not is_stock:
        model.save_pretrained(folder)
        model = framework.model_loader(folder, dtype="bfloat16", device_map="cuda")
    elif adapter:
        model = model.bfloat16()
    options = {"use_cpu": False, "bf16": True, "gradient_accumulation_steps": 1, "logging_steps": 100, **arguments}
    args, last = SFTConfig(str(folder), **two_steps(**options)), LastStep()
    if not is_stock:
        model, (adapter,) = framework.augmentation(model, args, (adapter,))
    data = Dataset.from_list(rows or random_examples(3, prefix=20))
    trainer = SFTTrainer(
        model, args, train_dataset=data, processing_class=tiny_tokenizer(), peft_config=adapter, callbacks=[last]
    )
    if not is_stock:
        framework.prepare(trainer)
    trainer.train()
    if not is_stock:
        ran = {name: each.backend for plugin in framework.report().values() for name, each in plugin.patches.items()}
        assert {ran[name] for name in ("rms_norm", "lm_head", "experts") if name in ran} == {"triton"}
        assert ran["unpadding"] not in ("", "reference")
    return last.counts


def places(counts):
    return Counter(wait.where for wait in counts.waits)


@each_job
def test_a_step_keeps_to_its_budget_of_waits_and_launches(tmp_path, job):
    """The stock twin of a 4-bit job is dense, since bitsandbytes' CUDA kernels can't run here. That launches less."""
    ours, deeper = (train(tmp_path / str(layers), job, layers) for layers in (2, 4))
    stock, deeper_stock = (train(tmp_path, job, layers, is_stock=True) for layers in (2, 4))
    assert places(deeper) == places(ours)  # so no layer waits
    assert len([wait for wait in ours.waits if "/src/trainboost" in wait.where]) <= 3, places(ours)
    assert len(ours.waits) <= len(stock.waits) + 3, (places(ours), places(stock))
    two_layers, (most_per_layer, most_outside) = deeper.launches - ours.launches, LAUNCHES[job]
    assert two_layers <= deeper_stock.launches - stock.launches
    assert two_layers / 2 <= most_per_layer, (deeper.aten - ours.aten, deeper.triton - ours.triton)
    assert ours.launches - two_layers <= most_outside, (ours.aten, ours.triton)


@pytest.mark.slow
def test_the_command_adds_at_most_three_waits_to_the_trainers_own(tmp_path, command, monkeypatch):
    last, stock_train = LastStep(), SFTTrainer.train
    stock = train(tmp_path, "dense LoRA", is_stock=True)

    def counted_train(trainer, **kwargs):
        trainer.add_callback(last)
        return stock_train(trainer, **kwargs)

    monkeypatch.setattr(SFTTrainer, "train", counted_train)
    command("train --model llama --data sums.jsonl --use_peft --per_device_train_batch_size 12 --max_steps 2")
    assert last.counts.triton
    assert len(last.counts.waits) <= len(stock.waits) + 3, (places(last.counts), places(stock))


@each_job
def test_every_binary_that_training_launches_was_checked_before(tmp_path, job, monkeypatch):
    from trainboost_devtools.pretend_gpu.triton_driver import Binary

    checked, trained, unchecked, checks = set(), set(), set(), []
    compare, run = first_use._compare, Binary.run

    def watched_compare(*args, **kwargs):
        checks.append(args)
        compare(*args, **kwargs)
        checks.pop()

    def watched_run(binary, *args):
        (checked if checks else trained).add(binary)
        if binary not in checked:
            unchecked.add(binary.name)
        run(binary, *args)

    monkeypatch.setattr(first_use, "_compare", watched_compare)
    monkeypatch.setattr(Binary, "run", watched_run)
    # Triton specialises on integers that are 1 or divide by 16, and launchers choose tiles by size.
    rows = [{"input_ids": [2 + n % 99 for n in range(length)]} for length in (2, 3, 16, 17, 37, 128, 300)]
    train(tmp_path, job, rows=rows, per_device_train_batch_size=1, max_steps=len(rows))
    assert len(trained) > 10
    assert not unchecked
