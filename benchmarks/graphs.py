"""How many CUDA graphs batches of real lengths need, and how much padding they add.

    python -m trainboost_devtools.pretend_gpu --triton stub benchmarks/graphs.py FILE [FILE ...]

Each file has lines with a `prompt` and a `completion` of messages. Only the lengths and the shared prefixes matter, so
the model is tiny. A graph is one bucket's forward and backward.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any
from unittest import mock

from peft import get_peft_model
from transformers import AutoTokenizer

from trainboost import AccelerationFramework
from trainboost_cuda_graphs.graph import Graph
from trainboost_cuda_graphs.layers import LayerGraphs
from trainboost_kit.testing.models import VOCAB, lora_config, padded_batch, tiny_model

_CONFIG = Path(__file__).parents[1] / "configs/cuda-graphs.yaml"


def read_batches(path: Path, flags: argparse.Namespace) -> list[dict[str, Any]]:
    tokenizer, draw = AutoTokenizer.from_pretrained(flags.tokenizer), random.Random(flags.seed)
    lines = path.read_text().splitlines()
    order: list[str] = []
    while len(order) < flags.batches * flags.rows:
        order += draw.sample(lines, len(lines))
    examples = []
    for row in map(json.loads, order[: flags.batches * flags.rows]):
        tokens = tokenizer.apply_chat_template(row["prompt"] + row["completion"], return_dict=False)
        tokens = [token % VOCAB for token in tokens[: flags.max_length]]
        examples.append({"input_ids": tokens, "labels": tokens})
    return [padded_batch(examples[start : start + flags.rows]) for start in range(0, len(examples), flags.rows)]


def measure(batches: list[dict[str, Any]]) -> str:
    model = get_peft_model(tiny_model(num_hidden_layers=1), lora_config()).cuda()
    AccelerationFramework(_CONFIG).augmentation(model)

    def spy(owner: type, name: str) -> Any:
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    # Stubbed kernels leave zeros, which the unpadding's comparison of whole models would refuse.
    unchecked = mock.patch("trainboost_padding_free.patches.checks.near", return_value=True)
    with unchecked, spy(LayerGraphs, "__call__") as calls, spy(Graph, "__init__") as captures:  # noqa: SIM117
        with spy(Graph, "__call__") as replays:
            for batch in batches:
                model(**{name: each.cuda() for name, each in batch.items()}, use_cache=False).loss.backward()
    tokens, replayed = (sum(each.args[1].sizes.tokens for each in spied.call_args_list) for spied in (calls, replays))
    padding = sum(each.args[0].bucket.tokens for each in replays.call_args_list) - replayed
    return f"{captures.call_count} | {replays.call_count} | {padding / tokens:.2%} | {padding / replayed:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"batches": 200, "rows": 4, "max_length": 512, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args()
    print("| Data | Graphs | Batches replayed | Padding, of all tokens | Of replayed tokens |\n|---|---|---|---|---|")
    for path in flags.files:
        print(f"| {path.stem} | {measure(read_batches(path, flags))} |")


if __name__ == "__main__":
    main()
