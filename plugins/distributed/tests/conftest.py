import pytest

import trainboost_distributed.plugin  # noqa: F401  (once, and not in every forked rank)
from trainboost_devtools.jobs import TinyJob
from trainboost_kit.testing.models import ADAPTATIONS, lora_config, tiny_model

SECTIONS = {
    "ddp": {"ddp": {}},
    "fsdp": {"fsdp": {}},
    "tensor": {"tensor_parallel": {"degree": 2}},
    "pipeline": {"pipeline_parallel": {"stages": 2}},
    "experts": {},
}


@pytest.fixture
def job(tmp_path):
    """`job("fsdp+tensor", "qwen2", "lora")`. `sections` changes or adds those under `distributed`."""

    def make(layout, family="llama", adaptation="full", sections=None, config=None, plugins=None, **fields):
        tiny_model(family, **config or {}).save_pretrained(tmp_path / family)
        distributed = {key: value for name in layout.split("+") for key, value in SECTIONS[name].items()}
        training = {"distributed": distributed | (sections or {}), **(plugins or {})}
        if "experts" in layout:
            training["moe"] = {"megablocks": {"ep_degree": 2}}
        adapter = adaptation if callable(adaptation) else {**ADAPTATIONS, "lora": lora_config}[adaptation]
        return TinyJob(tmp_path / family, tmp_path / layout, {"training": training}, adapter, **fields)

    return make
