"""Every causal LM that transformers knows, shrunk: one step of SFTTrainer, stock against ours, merged and streamed.
Then in bfloat16, as on a CPU without instructions for it.

A type that can't be shrunk, or that stock training fails on, is skipped. The others are the rows of docs/models.md.
"""

import dataclasses
import multiprocessing
import os
import random
import re
import resource
import tempfile
from pathlib import Path

import datasets
import psutil
import pytest
import torch
import transformers
from filelock import FileLock
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from trl import SFTConfig, SFTTrainer

from trainboost import AccelerationFramework, UnsupportedModelError
from trainboost_kit.kernels import cpu, int16
from trainboost_kit.patching.parity import TOLERANCE, relative_errors
from trainboost_kit.testing.products import emulated_products

PAGE = Path(__file__).parents[1] / "docs/models.md"
COLUMNS = ("lm_head", "rms_norm", "gated_mlp", "rope", "lora", "recurrent", "unpadding", "shared_prefixes", "experts")
VOCAB, MOST_WEIGHTS = 211, 40e6
# A mask that the model extends, sizes that differ by layer, and a router with an adapter.
QUICK = ("deepseek_v4", "gemma4_text", "mixtral")
# It zeroes a row of its embeddings as it loads.
UNSTREAMED = ("youtu",)
DEFAULTS = {"fused_ops_and_kernels": {}, "attention": {"padding_free": {}}, "moe": {"megablocks": {}}}
STREAMED = {**DEFAULTS, "layer_streaming": {"memory_budget": "8GiB", "resident_layers": 0}}
FIXED = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}
DEPTH = "num_hidden_layers|n_layers?|num_layers|(num_)?(de|en)coder_layers|num_blocks|depth"
# A config field that has a number, and whose whole name matches, gets the first such value.
SIZES = {
    r"vocab_size|vocab_size_per_layer_input|unpadded_vocab_size": VOCAB,
    r"hidden_size|n_embd|d_model|emb_dim|embedding_(size|dim)|(out|text)_hidden_size": 64,
    r".*(moe|expert).*_(intermediate|hidden)_size|hidden_size_per_layer_input": 24,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|mlp_dim": 96,
    r".*num_key_value_heads|kv_n_heads|linear_num_key_heads|(moe_)?(top_?k|k)|top_k_experts|num_experts_per_tok": 2,
    r".*attention_heads|n_heads?|(linear_)?num_(value_)?heads|index(er)?_n(um)?_heads|zero_expert_num": 4,
    r"(moe_)?num_(local_)?experts|n_routed_experts|mamba_(n|num)_heads|qk_rope_head_dim|.*state_size|mamba_d_state": 8,
    r".*head_dim|dim_head|kv_channels|.*lora_rank|query_pre_attn_scalar|(mamba_)?chunk_size|hc_lowrank": 16,
    r"n_groups?|attn_layer_period|rotary_dim|o_groups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|attn_layer_offset": 1,
    # Like real ones, these reach beyond the plugins' first-batch checks, but not to the end of a row.
    r".*window(_size|_len)?|attention_chunk_size|local_attention|index_topk|indexer_budget|floor_scale|.*_n_floor": 32,
    r"(attn|final)_logit_softcapping": 2,
    r"(embedding|residual|lm_head|attention)_multiplier|logits_scaling": 0.7,
    r".*(dropout|dropout_prob|dropout_rate|pdrop|layerdrop|jitter_noise|jitter_eps|drop_path_rate)": 0,
}
# What the rules can't guess, and layer mixes that real checkpoints have but the default config lacks.
EXTRA = {
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2, "position_embedding_type": "rope"},
    "bamba": {"attn_layer_indices": [1, 3]},
    "lfm2 lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gemma4_text gemma4_unified_text": {"global_head_dim": 32, "final_logit_softcapping": 2.0},
    "gemma4_text gemma3n_text": {"num_kv_shared_layers": 2},
    "falcon_h1": {"mlp_multipliers": [0.7, 0.4], "mamba_d_ssm": 128},
    "deepseek_v2 dots1": {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1},
    "hunyuan_v1_dense hunyuan_v1_moe ministral nemotron": {"head_dim": 16, "num_key_value_heads": 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "kolibri1_1": {"index_num_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "xmod": {"default_language": "en_XX"},
    "cpmant": {"init_std": 0.02},  # with these two's defaults, rounding alone moves stock beyond the tolerance
    "dory": {"initializer_range": 0.5, "n_input_layers": 1, "n_output_layers": 1},
}
# The linear layers that stock PEFT can't adapt.
UNADAPTED = {"out_proj": "falcon_h1 falcon_mamba mamba mamba2 nemotron_h", "router": "llama4_text phimoe"}
UNADAPTED |= {"o_a_proj": "deepseek_v4"}


def shrunk(default):
    """The arguments of a tiny config that has each kind of layer that the default one has."""
    fields = {each.name: each.default for each in dataclasses.fields(default)}
    values = {name: vars(default).get(name) for name in fields}
    small, depth = {}, getattr(default, "num_hidden_layers", None)
    per_layer = {name: each for name, each in values.items() if isinstance(each, list) and len(each) == depth}
    per_layer = {name: each for name, each in per_layer.items() if len(set(map(str, each))) < 7}  # not indices
    kinds = list(zip(*per_layer.values(), strict=True))
    kept = [at for at, kind in enumerate(kinds) if kind not in kinds[:at]]
    kept = (kept * 4)[: max(4, len(kept))]
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            small[name] = {"model_type": value.model_type, **shrunk(value)}
        elif name in per_layer:
            small[name] = [value[at] for at in kept]
        elif name in FIXED:
            small[name] = FIXED[name]
        elif type(fields[name]) in (int, float) and value is not None:  # otherwise, the config derives it
            rules = {DEPTH: max(4, len(kept)), r".*_token_(id|index)": 3, **SIZES}
            size = next((size for rule, size in rules.items() if re.fullmatch(rule, name)), value)
            small[name] = size * type(value)(1)
    if values.get("num_key_value_heads") == values.get("num_attention_heads", 0):
        small["num_key_value_heads"] = 4
    for names, extra in EXTRA.items():
        small |= extra if default.model_type in names.split() else {}
    return small


def save_checkpoint(kind, folder):
    config = CONFIG_MAPPING[kind](**shrunk(CONFIG_MAPPING[kind]()))
    with torch.device("meta"):
        if (count := AutoModelForCausalLM.from_config(config).num_parameters()) > MOST_WEIGHTS:
            raise MemoryError(f"it keeps {count:,} weights")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.1))
    model.save_pretrained(folder)
    return type(model)


def rows():
    draw = random.Random(1)
    prefix = draw.choices(range(4, VOCAB), k=9)
    for prompt, answer in ((3, 60), (20, 6), (1, 13), (30, 22)):
        ids = prefix + draw.choices(range(4, VOCAB), k=prompt + answer)
        yield {"input_ids": ids, "labels": [-100] * (len(ids) - answer) + ids[-answer:]}


class KeepGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.found = {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def step(family, folder, framework=None, microbatches=1, dtype=torch.float32):
    """The loss and the gradients of one step."""
    load = framework.model_loader if framework and framework.requires_custom_loading else family.from_pretrained
    model = load(folder, dtype=dtype)
    settings = {"per_device_train_batch_size": 4 // microbatches, "gradient_accumulation_steps": microbatches}
    settings |= {"max_steps": 1, "max_grad_norm": 0, "optim": "sgd", "use_cpu": True}
    settings |= {"bf16": dtype == torch.bfloat16, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    args = SFTConfig(folder, activation_checkpointing=model.supports_gradient_checkpointing, **settings)
    left = [name for name, kinds in UNADAPTED.items() if model.config.model_type in kinds.split()] or None
    lora = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", exclude_modules=left, task_type="CAUSAL_LM")
    if framework:
        model, (lora,) = framework.augmentation(model, args, modifiable_args=(lora,))
    words = Tokenizer(models.WordLevel({str(index): index for index in range(VOCAB)}, unk_token="3"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    data, gradients = datasets.Dataset.from_list(list(rows())), KeepGradients()
    trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, peft_config=lora)
    trainer.add_callback(gradients)
    for name, weight in trainer.model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.05, generator=torch.Generator().manual_seed(sum(name.encode())))
    if framework:
        framework.prepare(trainer)
    return trainer.train().training_loss, gradients.found


def compare(kind, folder):
    """Why the type is skipped, or for each set of plugins the worst error and the patches that ran."""
    try:
        family = save_checkpoint(kind, folder)
        expected = {microbatches: step(family, folder, None, microbatches) for microbatches in (1, 2)}
        stock = expected[1][1]
        assert all(each.isfinite().all() for each in stock.values()), "its gradients are not finite"
        assert any(each.any() for each in stock.values()), "its gradients are all zero"
    except Exception as error:
        return f"without any plugin, {type(error).__name__}: {str(error)[:100]}"
    found = []
    for sections, microbatches in ((DEFAULTS, 1), (DEFAULTS, 2), (STREAMED, 1)):
        framework = AccelerationFramework({"plugins": {"training": sections}})
        if kind in UNSTREAMED and sections is STREAMED:
            with pytest.raises(UnsupportedModelError, match="changes a weight as it loads"):
                framework.model_loader(folder)
            continue
        (loss, stock), (our_loss, ours) = expected[microbatches], step(family, folder, framework, microbatches)
        names = ours.keys() | stock.keys()
        sides = ({name: side.get(name, 0 * (stock | ours)[name]) for name in names} for side in (ours, stock))
        errors = {"loss": abs(our_loss / loss - 1), **relative_errors(*sides)}
        ran = {name for plugin in framework.report().values() for name, each in plugin.patches.items() if each.active}
        found.append(({name: error for name, error in errors.items() if not error <= TOLERANCE}, ran))
    return found


@pytest.fixture(scope="module")
def lazy_imports(tmp_path_factory):
    """Done once here, and not in every fork."""
    folder = str(tmp_path_factory.mktemp("zoo"))
    step(save_checkpoint("mixtral", folder), folder, AccelerationFramework({"plugins": {"training": DEFAULTS}}))


def each_type(quick):
    kinds = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return pytest.mark.parametrize(
        "kind", [pytest.param(k, marks=() if k in quick else pytest.mark.slow) for k in kinds]
    )


def in_a_fork(function, kind, folder):
    """Skips the test if `function` gives a reason."""

    def run():  # a config that doesn't shrink could fill the machine
        limit = psutil.Process().memory_info().data + (4 << 30)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        sender.send(function(kind, str(folder)))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(180)
    child.kill()
    assert receiver.poll(), "it crashed or hung"
    if isinstance(found := receiver.recv(), str):
        assert kind not in QUICK, found
        pytest.skip(found)
    return found


@each_type(QUICK)
@pytest.mark.usefixtures("lazy_imports")
def test_no_type_is_wrong_or_crashes(kind, tmp_path):
    found = in_a_fork(compare, kind, tmp_path)
    assert [wrong for wrong, _ in found] == [{}] * len(found)
    assert ("streamed_weights" in found[-1][1]) == (kind not in UNSTREAMED)
    assert kind not in QUICK or ("merging" in found[1][1]) == ("unpadding" in found[0][1])
    marks = ["yes" * (name in found[0][1]) for name in COLUMNS] + ["yes" * (kind not in UNSTREAMED)]
    row = f"| `{kind}` | {' | '.join(marks)} |\n"
    if os.environ.get("TRAINBOOST_WRITE_MODELS"):
        write_row(kind, row)
    assert row in PAGE.read_text(), f"Set TRAINBOOST_WRITE_MODELS=1 to put this into {PAGE.name}: {row}"


def emulated_in_a_step(kind, folder):
    """Why the type is skipped, or for each set of plugins what torch emulated, and whether the gradients are finite."""
    try:
        family = save_checkpoint(kind, folder)
        _, stock = step(family, folder, dtype=torch.bfloat16)
        assert all(each.isfinite().all() for each in stock.values()), "its gradients are not finite"
    except Exception as error:
        return f"without any plugin, {type(error).__name__}: {str(error)[:100]}"
    found = []
    for sections in (DEFAULTS, {"fused_ops_and_kernels": {}}):
        with emulated_products() as emulated:
            _, ours = step(
                family, folder, AccelerationFramework({"plugins": {"training": sections}}), 1, torch.bfloat16
            )
        found.append((emulated, all(each.isfinite().all() for each in ours.values())))
    return found


@each_type(quick=())
@pytest.mark.usefixtures("lazy_imports")
def test_no_type_reaches_an_emulated_product(kind, tmp_path):
    with cpu.use_method("int16" if int16.is_available() else "float32"):
        assert in_a_fork(emulated_in_a_step, kind, tmp_path) == [([], True)] * 2


def write_row(kind, row):
    with FileLock(Path(tempfile.gettempdir(), "trainboost-models.lock")):
        lines = PAGE.read_text().splitlines(keepends=True)
        rows = {line.split("`")[1]: line for line in lines if line.startswith("| `")} | {kind: row}
        PAGE.write_text(
            "".join([*(line for line in lines if not line.startswith("| `")), *map(rows.get, sorted(rows))])
        )
