"""Tiny vision-language models, and batches in which each row has one picture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText

from trainboost_kit.testing.models import VOCAB, padded_batch, tiny_config, tiny_tokenizer, with_large_weights

IMAGE, START = 4, 5
"""Tokens that stand for control characters in the tiny tokenizer."""

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_SQUARE = {**_TOWER, "image_size": 16}
_GRID = {"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 2, "patch_size": 4, "out_hidden_size": 40}
_QWEN = {"image_token_id": IMAGE, "vision_start_token_id": START, "video_token_id": 6, "vision_end_token_id": 7}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
_GEMMA4 = {
    "head_dim": 12,
    "global_head_dim": 16,
    "sliding_window": 3,
    "use_bidirectional_attention": "vision",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": VOCAB,
}
# The text model with its settings, the tower's, and those of the whole. A picture takes four tokens in each.
VISION: dict[str, tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "idefics3": ("llama", {}, _SQUARE, {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 0}),
    "llava": ("llama", {}, {**_TOWER, "image_size": 8}, {"image_token_index": IMAGE, "vision_feature_layer": -1}),
    "gemma3": ("gemma3_text", {}, _SQUARE, {"image_token_index": IMAGE, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text",
        _GEMMA4,
        {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 4},
        {"image_token_id": IMAGE, "video_token_id": 6, "audio_token_id": 7},
    ),
    "qwen3_vl": (
        "qwen3_vl_text",
        {"head_dim": 16, "rope_parameters": _AXES},
        {**_GRID, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        _QWEN,
    ),
    "qwen3_5": ("qwen3_5_text", {"rope_parameters": _AXES}, {**_GRID, "num_position_embeddings": 16}, _QWEN),
}


def tiny_vision_model(family: str, **overrides: Any) -> Any:
    text, settings, tower, whole = VISION[family]
    text_config = tiny_config(text, **settings | overrides).to_dict()
    config = AutoConfig.for_model(family, text_config=text_config, vision_config=dict(tower), **whole)
    torch.manual_seed(0)
    return with_large_weights(AutoModelForImageTextToText.from_config(config, dtype=torch.float32))


def picture_batch(family: str, pictures: Sequence[int], side: str = "right") -> dict[str, Tensor]:
    """The rows have one prompt and uneven answers. Equal numbers stand for equal pictures."""
    prompt, rows = [9, 20, 31, 42, START, *[IMAGE] * 4, 53, 64], len(pictures)
    answers = [[10 + (row * 37 + at * 11) % 100 for at in range(2 + 3 * row)] for row in range(rows)]
    batch = padded_batch(
        [{"input_ids": prompt + each, "labels": [-100] * len(prompt) + each} for each in answers], side
    )
    kinds, places = (batch["input_ids"] == IMAGE).long(), torch.cartesian_prod(torch.arange(4), torch.arange(4))
    shapes = {"idefics3": (1, 3, 16, 16), "llava": (3, 8, 8), "gemma3": (3, 16, 16), "gemma4": (16, 48)}
    generators = (torch.Generator().manual_seed(each) for each in pictures)
    pixels = torch.stack([torch.rand(shapes.get(family, (16, 96)), generator=each) for each in generators])
    if family.startswith("qwen"):
        grid = torch.tensor([[1, 4, 4]] * rows)
        return batch | {"pixel_values": pixels.flatten(0, 1), "image_grid_thw": grid, "mm_token_type_ids": kinds}
    extras = {
        "gemma3": {"token_type_ids": kinds},
        "gemma4": {"mm_token_type_ids": kinds, "image_position_ids": places.repeat(rows, 1, 1)},
    }
    return batch | {"pixel_values": pixels} | extras.get(family, {})


def save_with_processor(folder: Any) -> None:
    """A tiny Idefics3, whose chat template takes only parts, as SmolVLM's does."""
    from transformers import Idefics3Processor
    from transformers.models.idefics3 import Idefics3ImageProcessorPil

    template = (
        "{% for message in messages %}{{ message.role[0] }}:{% for part in message.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    edge, tokenizer = {"longest_edge": 16}, tiny_tokenizer()
    tokenizer.add_tokens(["<global-img>"], special_tokens=True)
    pictures = Idefics3ImageProcessorPil(size=edge, max_image_size=edge, do_image_splitting=False)
    processor = Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=template)
    model = tiny_vision_model("idefics3", vocab_size=len(processor.tokenizer))
    model.config.image_token_id = processor.image_token_id
    for part in (model, processor):
        part.save_pretrained(folder)
