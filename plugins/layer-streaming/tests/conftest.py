from functools import cache

import pytest
import torch

from trainboost import AccelerationFramework
from trainboost_kit.testing.models import tiny_model
from trainboost_streaming.ops.reader import Buffer


@pytest.fixture(autouse=True)
def harsh_streaming(monkeypatch):
    """Blocks so small that every weight takes several, and buffers that turn to NaN once they are given back."""
    monkeypatch.setattr("trainboost_streaming.ops.reader.BLOCK_BYTES", 3000)
    monkeypatch.setattr(Buffer, "release", lambda buffer: buffer.data.fill_(0xFF))
    # The real calls would last for the rest of the test process, or take long in it.
    monkeypatch.setattr("trainboost_streaming.patches.budget.return_freed_memory", lambda size: None)
    monkeypatch.setattr("trainboost_streaming.patches.budget.trim_heap", lambda: None)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny model's folder, in bfloat16, with every layer spread over several files."""

    @cache
    def save(family="llama", dtype=torch.bfloat16, **overrides):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family, **overrides).to(dtype).save_pretrained(folder, max_shard_size="12KB")
        return folder

    return save


@pytest.fixture
def streamed():
    """Loads a folder with nothing resident, unless told otherwise. Gives the model, and a way to read its records."""

    def load(folder, dtype=torch.float32, **options):
        framework = AccelerationFramework(
            {"plugins": {"training": {"layer_streaming": {"resident_layers": 0, **options}}}}
        )
        return framework.model_loader(str(folder), dtype=dtype), lambda: framework.report()["StreamingPlugin"].patches

    return load
