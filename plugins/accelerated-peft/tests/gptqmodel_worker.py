"""Has gptqmodel quantise one model, and run every checkpoint in a folder. It patches transformers, so it runs apart."""

import sys
from pathlib import Path

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from safetensors.torch import save_file

dense, folder = sys.argv[1], Path(sys.argv[2])
torch.manual_seed(0)
model = GPTQModel.load(dense, QuantizeConfig(bits=4, group_size=64, desc_act=True, sym=False, device="cpu"))
rows = [{"input_ids": torch.randint(3, 131, (64,)).tolist(), "attention_mask": [1] * 64} for _ in range(16)]
model.quantize(rows, batch_size=1, backend=BACKEND.TORCH)
model.save(str(folder / "theirs"))

results = {}
for path in sorted(folder.iterdir()):
    model = GPTQModel.load(str(path), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        results[f"{path.name}.logits"] = model(torch.arange(3, 27)[None]).logits.float()
        results[f"{path.name}.weight"] = model.model.layers[1].mlp.down_proj.dequantize_weight().t().contiguous()
save_file(results, folder / "results.safetensors")
