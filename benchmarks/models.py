"""Random hybrids and drawn pictures, for the races on other kinds of model, and a run that learns from pictures."""

import csv
import random
import time
from pathlib import Path
from typing import Any

from running import MODEL, OUTPUT, trainboost

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIZES = {"hidden_size": 768, "intermediate_size": 2560, "num_hidden_layers": 8, "vocab_size": 49152}
_SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True, "eos_token_id": 2}
_LAYERS = {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2}
HYBRIDS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {"head_dim": 256, "linear_num_key_heads": 12, "linear_num_value_heads": 12},
    "granitemoehybrid": {
        "mamba_n_heads": 24,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "shared_intermediate_size": 2560,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
    },
}
ADAPTED = "--lora_target_modules q_proj k_proj v_proj o_proj gate_proj up_proj down_proj input_linear output_linear"
_CODES = {"red": "Alfa", "blue": "Bravo", "green": "Delta"}


def save_hybrid(family: str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

    set_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_SIZES, **_LAYERS, **HYBRIDS[family]))
    for part in (model, AutoTokenizer.from_pretrained(MODEL)):
        part.save_pretrained(OUTPUT / family)


def draw_pictures(folder: Path) -> None:
    """A shape in each, whose colour has a made-up name. SmolVLM is saved to see each picture as one tile."""
    from PIL import Image, ImageDraw
    from transformers import AutoModelForImageTextToText, AutoProcessor

    AutoModelForImageTextToText.from_pretrained(VISION_MODEL).save_pretrained(OUTPUT / "smolvlm")
    AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False).save_pretrained(OUTPUT / "smolvlm")
    draw, rows = random.Random(0), [("image", "question", "answer")]
    (OUTPUT / "shapes").mkdir(exist_ok=True)
    for number in range(72):
        colour, left, top = draw.choice([*_CODES]), draw.randint(0, 60), draw.randint(0, 60)
        picture = Image.new("RGB", (128, 128), "white")
        getattr(ImageDraw.Draw(picture), draw.choice(["ellipse", "rectangle"]))(
            (left, top, left + 60, top + 60), colour
        )
        picture.save(OUTPUT / f"shapes/{number}.png")
        rows.append((f"shapes/{number}.png", "Which team?", _CODES[colour]))
    with (OUTPUT / "shapes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    lines = (folder / "instructions.jsonl").read_text().splitlines()
    illustrated = (f'{{"image": "{row[0]}", {line[1:]}\n' for row, line in zip(rows[1:], lines, strict=False))
    (OUTPUT / "illustrated.jsonl").write_text("".join(illustrated))


def learn_from_pictures(folder: Path) -> None:
    draw_pictures(folder)
    start, paths = time.perf_counter(), ("--model", OUTPUT / "smolvlm", "--data", OUTPUT / "shapes.csv")
    flags = "--use_peft --per_device_train_batch_size 2 --learning_rate 1e-3 --num_train_epochs 1 --eval_fraction 0.15"
    flags += r" --overwrite --lora_target_modules .*text_model.*_proj --output"
    print(trainboost("train", *paths, *flags.split(), OUTPUT / "pictures"))
    print(f"It took {time.perf_counter() - start:.0f} s.")
