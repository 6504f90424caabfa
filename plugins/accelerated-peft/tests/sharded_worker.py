"""One of two ranks. Exits with an error unless FSDP, in bfloat16, leaves a quantised layer's arithmetic as it was."""

import copy
import json
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from trainboost import AccelerationFramework

folder, config, store, rank = sys.argv[1:]
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=int(rank))
mlp = AccelerationFramework(json.loads(config)).model_loader(folder, dtype=torch.float32).model.layers[0].mlp
whole, size = copy.deepcopy(mlp).bfloat16(), sum(p.nbytes for p in mlp.parameters())
fully_shard(mlp, mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=True)
assert sum(p.to_local().nbytes for p in mlp.parameters()) < 0.6 * size
for rows in (3, 30):
    x = torch.randn(rows, 40, dtype=torch.bfloat16, requires_grad=True)
    results = []
    for each in (mlp, whole):
        out = each(x)
        out.square().sum().backward()
        results.append((out, x.grad))
        x.grad = None
    torch.testing.assert_close(*results, rtol=0, atol=0)
dist.destroy_process_group()
