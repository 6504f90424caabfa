"""Random combinations of a family, adapters, a budget, odd rows and a host, each against stock.

A trial depends only on its seed, so a failure's id reruns it. The order is fixed, and the trials of a worker share a
process, so state that one leaves behind reaches the next.
"""

import contextlib
import copy
import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import transformers as tf
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from trainboost import AccelerationFramework, boost
from trainboost_kit.patching.parity import TOLERANCE, relative_errors
from trainboost_kit.testing.models import VOCAB, enable_checkpointing, padded_batch, tiny_model, tiny_tokenizer
from trainboost_kit.testing.parity import two_steps
from trainboost_kit.testing.vision import picture_batch, tiny_vision_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

DENSE = ["llama", "qwen3", "gemma2", "gemma3_text", "qwen3_5_text", "granitemoehybrid", "mistral"]
MIXTURES = ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_next"]
VISION = ["idefics3", "gemma3", "gemma4", "qwen3_vl", "qwen3_5", "llava"]
ADAPTERS = {
    "full": None,
    "lora": {},
    "dora": {"use_dora": True},
    "ranks": {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}},
    "saved modules": {"modules_to_save": ["embed_tokens", "input_layernorm"]},
    "biases": {"bias": "all"},
}
ODDITIES = ["duplicates", "prefixes", "one token", "no labels", "left", "long", "specials", "common start"]
METHODS = {
    "SFT": [{"loss_type": "dft"}, {"label_smoothing_factor": 0.1}, {"pad_to_multiple_of": 8}],
    "DPO": [{"loss_type": ["sigmoid", "sft"]}, {"use_weighting": True}, {"precompute_ref_log_probs": True}],
    "KTO": [{"loss_type": "apo_zero_unpaired"}, {"precompute_ref_log_probs": True}],
    "GRPO": [{"beta": 0.1}, {"num_iterations": 2}, {"loss_type": "grpo"}, {"steps_per_generation": 4}, {"top_k": 9}],
    "RLOO": [{"num_iterations": 2}, {"beta": 0.0}, {"mask_truncated_completions": True}],
    "Distillation": [{"beta": 0.0}, {"beta": 0.3}, {"beta": 1.0}],
}
GENERATION = [
    {"repetition_penalty": 1.4},
    {"no_repeat_ngram_size": 2},
    {"min_new_tokens": 4},
    {"eos_token_id": [1, *range(40, 130, 5)]},
    {"eos_token_id": None},
    {"do_sample": True, "top_k": 8, "num_return_sequences": 3},
    {"guidance_scale": 1.5},
    {"num_beams": 2},
]


@dataclass
class Trial:
    seed: int
    family: str
    adapter: str
    budget: str | None
    is_checkpointed: bool
    attention: str
    oddities: list[str]

    @classmethod
    def draw(cls, draw):
        family, adapter = draw.choice(2 * DENSE + 2 * MIXTURES + VISION), draw.choice([*ADAPTERS])
        memory = draw.choice([None, None, "1B", "60KB", "600KB", "3MB"]), draw.random() < 0.5
        attention, oddities = draw.choice(["sdpa", "sdpa", "eager"]), draw.sample(ODDITIES, draw.randint(1, 4))
        return cls(draw.randrange(10**6), family, adapter, *memory, attention, oddities)

    @property
    def side(self):
        return "left" if "left" in self.oddities else "right"

    @property
    def plugins(self):
        sections = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}}
        sections |= {"moe": {"megablocks": {}}} if self.family in MIXTURES else {}
        sections |= {"long_context": {"activation_budget": self.budget, "strict": False}} if self.budget else {}
        return {"plugins": {"training": sections}}

    def base(self):
        model = tiny_vision_model(self.family) if self.family in VISION else tiny_model(self.family)
        with contextlib.suppress(ValueError):  # not every family has both
            model.set_attn_implementation(self.attention)
        return model

    def adapter_config(self, model):
        if (options := ADAPTERS[self.adapter]) is None:
            return None
        linear = [name for name, each in model.named_modules() if type(each) is torch.nn.Linear]
        targets = [name for name in linear if not name.endswith(("lm_head", "router"))]
        return LoraConfig(r=4, lora_alpha=6, target_modules=targets, task_type="CAUSAL_LM", **options)

    def model(self, is_ours, nudge=0.0):
        model = self.base()
        if self.is_checkpointed:
            enable_checkpointing(model)
        model = get_peft_model(model, config) if (config := self.adapter_config(model)) else model
        randomize(model, nudge)
        return (AccelerationFramework(self.plugins).augmentation(model)[0] if is_ours else model).train()

    def triples(self):
        """A prompt and two answers, as tokens."""
        draw, odd, rows = random.Random(self.seed), self.oddities, []
        letters = [*range(35, VOCAB - 1), *[0, 1] * 6 * ("specials" in odd)]

        def some(most, least=1):
            return [*draw.choices(letters, k=draw.randint(least, most) - 1), draw.randrange(35, 120)]

        start = some(12, 5) * ("common start" in odd)
        for _ in range(12):
            most, chance = 90 if "long" in odd and draw.random() < 0.4 else 9, draw.random()
            row = [start + some(most), some(most), some(9)]
            if rows and "duplicates" in odd and chance < 0.35:
                row = copy.deepcopy(draw.choice(rows))
            elif rows and "prefixes" in odd and chance > 0.5:
                prompt, answer, _ = draw.choice(rows)
                whole = prompt + answer
                cut = draw.randint(1, len(whole) - 1)
                row = [whole[:cut], whole[cut:], whole[cut:] + some(4)]
            elif "one token" in odd and 0.3 < chance < 0.6:
                row = [some(1), some(1), some(1)]
            rows.append(row)
        return rows

    def examples(self):
        rows = []
        for at, (prompt, answer, _) in enumerate(self.triples()):
            labels = [-100] * len(answer) if "no labels" in self.oddities and at % 4 == 2 else answer
            rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + labels})
        return rows

    def batches(self):
        draw, rows = random.Random(self.seed), self.examples()
        for at in (0, 4, 8):
            if self.family in VISION and draw.random() < 0.75:
                yield picture_batch(self.family, draw.choices(range(3), k=draw.randint(1, 4)), self.side)
            else:
                yield padded_batch(rows[at : at + draw.randint(1, 4)], self.side)


def randomize(model, nudge):
    """Adapters that aren't zero. A `nudge` moves every weight as rounding would."""
    for name, weight in model.named_parameters():
        generator = torch.Generator().manual_seed(sum(name.encode()))
        if "lora_A" in name or "lora_B" in name:
            weight.data.normal_(std=0.1, generator=generator)
        weight.data.mul_(1 + nudge * torch.randn(weight.shape, generator=generator))


def gradients(model):
    trained = ((name, each) for name, each in model.named_parameters() if each.requires_grad)
    return {name: torch.zeros_like(each) if each.grad is None else each.grad.clone() for name, each in trained}


def worst(ours, stock):
    pairs = [
        pair for pair in zip(ours, stock, strict=True) if any(each.any() for side in pair for each in side.values())
    ]
    return max((error, name) for pair in pairs for name, error in relative_errors(*pair).items())


def assert_like_stock(run, trial):
    """`run(is_ours, nudge)` gives a list of mappings to tensors."""
    stock = run(False, 0.0)
    error, name = worst(run(True, 0.0), stock)
    if error > TOLERANCE and error <= 5 * worst(run(False, 1e-7), stock)[0]:
        pytest.skip(f"rounding alone moves stock nearly as far as {error:.0e}")
    assert error <= TOLERANCE, (name, trial)


def rows_and_settings(trial, method, tokenizer):
    text = [[*map(tokenizer.decode, row)] for row in trial.triples()]
    if method == "SFT":
        return trial.examples(), {}, {"data_collator": partial(padded_batch, side=trial.side)}
    if method == "DPO":
        return [{"prompt": prompt, "chosen": a, "rejected": b} for prompt, a, b in text], {}, {}
    if method == "KTO":
        return [{"prompt": prompt, "completion": a, "label": len(b) % 2 == 0} for prompt, a, b in text], {}, {}
    rows = [{"prompt": prompt} for prompt, _, _ in text]
    settings = {"max_completion_length": 9, "generation_kwargs": {"eos_token_id": [1, *range(40, 130, 9)]}}
    if method == "Distillation":
        return rows, settings, {"teacher_model": tiny_model(seed=1)}
    reward = {"reward_funcs": lambda completion_ids, **_: [sum(ids) % 7 / 4 for ids in completion_ids]}
    return rows, settings | {"num_generations": 4}, reward


@pytest.mark.parametrize("seed", range(24))
def test_a_trainer(tmp_path, seed):
    draw = random.Random(f"trainer {seed}")
    trial, method = Trial.draw(draw), [*METHODS][seed % len(METHODS)]
    options = {name: value for each in draw.sample(METHODS[method], draw.randint(0, 2)) for name, value in each.items()}
    options |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "learning_rate": 1e-3}

    def run(is_ours, nudge):
        class Keep(tf.TrainerCallback):
            def on_pre_optimizer_step(self, *args, model, **kwargs):
                found.append(gradients(model))

        model, tokenizer, found = trial.base(), tiny_tokenizer(), []
        model.save_pretrained(tmp_path)  # for a reference, which the trainer loads by name
        model.config.name_or_path = str(tmp_path)
        rows, settings, more = rows_and_settings(trial, method, tokenizer)
        settings = two_steps(activation_checkpointing=trial.is_checkpointed, **settings, **options)
        data = Dataset.from_list(rows)
        more |= {"train_dataset": data, "eval_dataset": data.take(4), "processing_class": tokenizer}
        more |= {"args": getattr(trl, f"{method}Config")(tmp_path, **settings), "callbacks": [Keep()]}
        tf.set_seed(0)
        trainer = getattr(trl, f"{method}Trainer")(model, peft_config=trial.adapter_config(model), **more)
        randomize(trainer.model, nudge)
        if is_ours:
            boost(trainer, trial.plugins)
        losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        return [*found, {"losses": 1 + torch.tensor(losses).abs()}]  # some are sums that cancel

    assert_like_stock(run, (trial, method, options))


def two_graphs(model, first, second):
    return 0.3 * model(**second).loss - model(**first).loss


def no_labels(model, first, second):
    logits = model(**{name: each for name, each in second.items() if name != "labels"}).logits
    return model(**first).loss + logits.logsumexp(-1).mean()


def late_logits(model, first, second):
    early, late = model(**first), model(**second)
    return early.loss + late.loss + early.logits.logsumexp(-1).mean()


def generate_between(model, first, second):
    loss = model(**first).loss
    model.eval().generate(torch.tensor([[40, 41, 42, 43, 44]] * 2), max_new_tokens=3, do_sample=False)
    model.train()
    return loss


def no_grad_between(model, first, second):
    loss = model(**first).loss
    with torch.no_grad():
        scale = model(**second).logits.std()
    return loss * scale


def backward_twice(model, first, second):
    loss = model(**first).loss
    loss.backward(retain_graph=True)
    return loss


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "step", [two_graphs, no_labels, late_logits, generate_between, no_grad_between, backward_twice]
)
def test_a_loop(step, seed):
    trial = Trial.draw(random.Random(f"{step.__name__} {seed}"))

    def run(is_ours, nudge):
        model = trial.model(is_ours, nudge)
        first, second, third = (each | {"use_cache": False} for each in trial.batches())
        (loss := step(model, first, second)).backward()
        found = gradients(model)
        model(**third).loss.backward()
        return [found, gradients(model), {"loss": 1 + loss.detach().abs()}]

    assert_like_stock(run, trial)


def change_weights(model, how):
    torch.manual_seed(0)
    weights = sorted(model.named_parameters())  # by name, since LoRA on experts reorders them as it runs
    noisy = {name: each.detach() + 0.05 * torch.randn_like(each) for name, each in weights}
    for name, each in weights if how in ("in place", "new storage") else ():
        each.data = each.data.copy_(noisy[name]) if how == "in place" else noisy[name]
    if how == "assign":
        model.load_state_dict(noisy, strict=False, assign=True)
    elif how == "disable" and hasattr(model, "peft_config"):
        model.base_model.disable_adapter_layers()


@pytest.mark.parametrize("seed", range(12))
def test_rollouts_follow_the_weights(seed):
    draw = random.Random(f"rollouts {seed}")
    trial, changes = Trial.draw(draw), draw.sample(["in place", "new storage", "assign", "disable"], 2)
    options = {"max_new_tokens": 14, "do_sample": False, "pad_token_id": 0}
    options |= {name: value for each in draw.sample(GENERATION, draw.randint(1, 3)) for name, value in each.items()}
    if "num_beams" in options:
        options.pop("num_return_sequences", None)
    prompts = padded_batch([{"input_ids": each, "labels": each} for each, _, _ in trial.triples()[:5]], "left")
    stock, ours = trial.model(False).eval(), trial.model(True).eval()
    for how in (None, *changes):
        tokens = []
        for model in (stock, ours):
            change_weights(model, how)
            tokens.append(model.generate(prompts["input_ids"], attention_mask=prompts["attention_mask"], **options))
        assert torch.equal(*tokens), (trial, options, how)
