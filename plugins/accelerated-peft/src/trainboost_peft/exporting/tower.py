"""A vision tower and its projector, as the second file that llama.cpp and Ollama take for pictures."""

import json
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor
from transformers import PreTrainedModel

from trainboost_kit.models.files import PROCESSOR_FILES, find_file
from trainboost_kit.models.loading import skeleton
from trainboost_kit.models.saved import SavedModel
from trainboost_peft.exporting.weights import PendingTensor, merged_tensor

# llama.cpp's name for the projector, by model type.
_PROJECTORS = {"gemma3": "gemma3", "qwen3_5": "qwen3vl_merger", "idefics3": "idefics3", "smolvlm": "idefics3"}
_UNUSED = re.compile(r"lm_head\.|model\.(language_model|text_model|vision_tower\.head)\.")
# These give the names in the gguf package's table, or the file's own names where that table has no entry.
_RENAMINGS = {
    r"^model\.vision_tower\.": "model.vision_model.",
    r"^model\.visual\.merger\.norm\.": "v.post_ln.",
    r"^model\.visual\.merger\.linear_fc1\.": "mm.0.",
    r"^model\.visual\.merger\.linear_fc2\.": "mm.2.",
    r"^model\.visual\.": "visual.",
    r"^model\.multi_modal_projector\.mm_input_projection_": "mm.input_projection.",
    r"^model\.multi_modal_projector\.mm_": "mm.",
}


def tower_keys(saved: SavedModel) -> dict[str, Any] | None:
    """None if llama.cpp has no such tower, or the model has no settings for pictures."""
    config, pictures = saved.config, _picture_settings(saved)
    if config.model_type not in _PROJECTORS or not {"image_mean", "image_std"} <= pictures.keys():
        return None
    tower, projector = config.vision_config, _PROJECTORS[config.model_type]
    if config.model_type == "qwen3_5":
        heads, layers, epsilon = tower.num_heads, tower.depth, 1e-6
        side = math.isqrt(tower.num_position_embeddings) * tower.patch_size
        own = {"spatial_merge_size": tower.spatial_merge_size, "is_deepstack_layers": [False] * layers}
    else:
        heads, layers, epsilon = tower.num_attention_heads, tower.num_hidden_layers, tower.layer_norm_eps
        side = tower.image_size
        if projector == "gemma3":
            own = {"projector.scale_factor": side // tower.patch_size // math.isqrt(config.mm_tokens_per_image)}
        else:
            longest = pictures.get("size", {}).get("longest_edge", side)
            own = {"projector.scale_factor": config.scale_factor, "preproc_image_size": longest}
    vision = own | {
        "projection_dim": config.get_text_config().hidden_size,
        "image_size": side,
        "patch_size": tower.patch_size,
        "embedding_length": tower.hidden_size,
        "feed_forward_length": tower.intermediate_size,
        "block_count": layers,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": float(epsilon),
        **{key: [*map(float, pictures[key])] for key in ("image_mean", "image_std")},
    }
    keys = {"general.architecture": "clip", "general.type": "mmproj", "clip.projector_type": projector}
    switches = {"clip.has_vision_encoder": True, "clip.use_gelu": True}
    return keys | switches | {f"clip.vision.{key}": each for key, each in vision.items()}


def tower_tensors(whole: PreTrainedModel, layers: int) -> Iterator[PendingTensor]:
    """With any adapter merged."""
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)

    def read(key: str, frame: int | None = None) -> Tensor:
        path, _, part = key.rpartition(".")
        values = merged_tensor(whole.get_submodule(path), part)
        values = values.float() + 1 if "soft_emb_norm" in key else values  # as Gemma's norms apply it
        return values if frame is None else values[:, :, frame]

    for key, tensor in skeleton(whole.config, False, as_saved=True).named_parameters():
        if _UNUSED.match(key):
            continue
        name = key
        for pattern, new in _RENAMINGS.items():
            name = re.sub(pattern, new, name)
        name, shape = table.get_name(name, try_suffixes=(".weight", ".bias")) or name, (*tensor.shape,)
        if len(shape) == 5:  # a convolution over two frames is stored as a tensor for each frame
            for frame, each in enumerate((name, f"{name}.1")):
                yield PendingTensor(each, (*shape[:2], *shape[3:]), partial(read, key, frame))
        else:
            yield PendingTensor(name, shape, partial(read, key))


def _picture_settings(saved: SavedModel) -> dict[str, Any]:
    """From the files, since a processor may need packages that an export doesn't."""
    for name, revision in ((saved.name, None), (saved.base, saved.revision)):
        for path in filter(None, (find_file(name, each, revision=revision) for each in PROCESSOR_FILES)):
            found = json.loads(Path(path).read_bytes())
            if "image_mean" in (found := found.get("image_processor", found)):
                return found
    return {}
