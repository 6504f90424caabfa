import pytest

from trainboost import AccelerationFramework


@pytest.fixture
def config():
    return {"plugins": {"training": {"fused_ops_and_kernels": {}}}}


@pytest.fixture
def fuse(config):
    """Patches a model in place, and gives a function that reads the patches' records."""

    def apply(model):
        framework = AccelerationFramework(config)
        framework.augmentation(model)
        return lambda: framework.report()["FusedOpsPlugin"].patches

    return apply
