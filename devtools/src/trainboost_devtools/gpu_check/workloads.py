"""The timed jobs: their shapes, their random weights and their batches. Every arm gets the same."""

import json
import random
import statistics
import tempfile
import zlib
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from trainboost_devtools.gpu_check.plan import MICROBATCHES, SHORT_ROWS, CheckSettings
from trainboost_kit.contracts.head import Model
from trainboost_kit.testing.models import padded_batch, tiny_tokenizer

_KEYS = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
_SHAPES: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    # Qwen3-0.6B, Llama-3.2-1B and Llama-3-8B
    "dense 0.6B": ((151936, 1024, 28, 16, 8, 128), {"intermediate_size": 3072, "tie_word_embeddings": True}),
    "dense 1B": ((128256, 2048, 16, 32, 8, 64), {"intermediate_size": 8192, "tie_word_embeddings": True}),
    "dense 8B": ((128256, 4096, 32, 32, 8, 128), {"intermediate_size": 14336}),
    "dense small": ((136, 64, 2, 4, 2, 16), {"intermediate_size": 128}),
    # The sizes of Granite-3.1-1B-a400m and OLMoE-1B-7B, in Qwen3's architecture, which every peer supports.
    "MoE 1B": (
        (49152, 1024, 24, 16, 8, 64),
        {"moe_intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 8},
    ),
    "MoE 8B": (
        (50304, 2048, 16, 16, 16, 128),
        {"moe_intermediate_size": 1024, "num_experts": 64, "num_experts_per_tok": 8},
    ),
    "MoE small": ((136, 64, 2, 4, 2, 16), {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}),
}
_BATCHES = 4


@dataclass(frozen=True)
class Workload:
    settings: CheckSettings
    job: str
    layers: int | None = None
    """Fewer than the model's own, to compile with."""

    @property
    def is_mixture(self) -> bool:
        return self.job.startswith("MoE")

    @property
    def nf4(self) -> bool:
        return self.job.startswith("NF4")

    @property
    def has_trainer(self) -> bool:
        """Whether a step is several microbatches of short rows, which only a trainer lets us merge."""
        return self.job.startswith("short-row")

    @property
    def tokens_in_a_step(self) -> float:
        return statistics.mean(sum(len(row["input_ids"]) for row in batch) for batch in self.examples())

    def config(self) -> Any:
        size = "small" if self.settings.small else self.job.split()[1]
        numbers, others = _SHAPES[f"{'MoE' if self.is_mixture else 'dense'} {size}"]
        shape = dict(zip(_KEYS, numbers, strict=True)) | others | {"max_position_embeddings": 8192}
        shape["num_hidden_layers"] = self.layers or shape["num_hidden_layers"]
        name = "Qwen3Moe" if self.is_mixture else "Qwen3" if self.job.endswith("0.6B") else "Llama"
        family, architecture = name.lower().replace("moe", "_moe"), f"{name}ForCausalLM"
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
        return AutoConfig.for_model(family, **shape, **tokens, architectures=[architecture], dtype=torch.bfloat16)

    def lora_targets(self) -> dict[str, Any]:
        attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
        if self.is_mixture:
            experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
            return {"target_modules": attention, "target_parameters": experts}
        return {"target_modules": [*attention, "gate_proj", "up_proj", "down_proj"]}

    def dense_model(self) -> Any:
        """Made on the device, with no file."""
        with torch.device(self.settings.device):
            model = AutoModelForCausalLM.from_config(self.config(), dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(self._weight(name, parameter.shape))
        return model

    def fill_adapters(self, model: Model) -> None:
        """B is not zero, as after the first steps of a run: products with zeros run faster, and prove less."""
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                scale = parameter.shape[-1] ** -0.5 if "lora_A" in name else 0.02
                parameter.data.copy_(self._noise(name, parameter.shape) * scale)

    def checkpoint(self) -> str:
        """A folder with the same weights. Each layer's file is written once, by whichever process first needs it."""
        config = self.config()
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(self.config())
        files: dict[str, dict[str, torch.Size]] = {}
        stem = self.job.replace("short-row", "LoRA").replace(" ", "-")  # those two have the same weights
        for name, parameter in skeleton.named_parameters():
            part = name.split(".")[2] if ".layers." in name else "rest"
            files.setdefault(f"{stem}-{part}.safetensors", {})[name] = parameter.shape
        folder = Path(tempfile.mkdtemp(dir=self.settings.checkpoints))
        for file, shapes in files.items():
            shared = folder.parent / file
            with FileLock(shared.with_suffix(".lock")):
                if not shared.exists():
                    save_file(self._stored(shapes), folder / file, {"format": "pt"})
                    (folder / file).rename(shared)
            (folder / file).hardlink_to(shared)
        index = {name: file for file, shapes in files.items() for name in shapes}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
        if self.nf4:
            config.quantization_config = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=torch.bfloat16,
            )
        config.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return str(folder)

    def _stored(self, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
        tensors = {}
        for name, shape in shapes.items():
            tensors[name] = self._weight(name, shape)
            if self.nf4 and name.endswith("_proj.weight"):
                from bitsandbytes.functional import quantize_4bit

                tensors[name], state = quantize_4bit(tensors[name], compress_statistics=True, quant_type="nf4")
                tensors |= {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
        return {name: tensor.cpu() for name, tensor in tensors.items()}

    def _weight(self, name: str, shape: torch.Size) -> Tensor:
        noise = self._noise(name, shape)
        if len(shape) == 1:
            return noise.mul_(0.1).add_(1)
        # Large embeddings keep tokens apart in deep layers, so that the experts' loads are about even.
        return noise.mul_(2 if self.is_mixture and "embed_tokens" in name else shape[-1] ** -0.5)

    def _noise(self, name: str, shape: torch.Size) -> Tensor:
        torch.manual_seed(zlib.crc32(name.encode()))
        return torch.randn(shape, dtype=torch.bfloat16, device=self.settings.device)

    def examples(self) -> list[list[dict[str, list[int]]]]:
        """Each step's rows, of log-normal lengths. About half of the tokens are unlabelled prompts."""
        draw, vocab, batches = random.Random(0), range(2, self.config().vocab_size), []
        rows, length = (3, 6) if self.settings.small else (self.settings.rows, self.settings.length)
        if self.has_trainer:
            rows, length = MICROBATCHES * SHORT_ROWS, max(4, length // 4)
        for _ in range(2 if self.settings.small else _BATCHES):
            shares, batch = [draw.lognormvariate(0, 0.5) for _ in range(rows)], []
            total = rows * length * draw.uniform(0.95, 1.05)
            for share in shares:
                ids = draw.choices(vocab, k=max(2, round(total * share / sum(shares))))
                prompt = max(1, int(len(ids) * draw.uniform(0.2, 0.8)))
                batch.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
            batches.append(batch)
        return batches

    def microbatches(self) -> list[list[dict[str, list[int]]]]:
        """The rows of each of the model's calls."""
        steps = self.examples()
        size = SHORT_ROWS if self.has_trainer else len(steps[0])
        return [step[start : start + size] for step in steps for start in range(0, len(step), size)]


def collate(examples: list[dict[str, list[int]]], form: str) -> dict[str, Any]:
    return padded_batch(examples) if form == "padded" else _flattened(examples)


def _flattened(examples: list[dict[str, list[int]]]) -> dict[str, Any]:
    """One row, as TRL's `padding_free` makes it."""
    lengths = [len(example["input_ids"]) for example in examples]
    batch = {name: torch.tensor([[token for each in examples for token in each[name]]]) for name in examples[0]}
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    bounds = {
        "cu_seq_lens_q": starts,
        "cu_seq_lens_k": starts,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }
    return {**batch, "position_ids": positions, **bounds}
