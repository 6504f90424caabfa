import pytest

from trainboost import AccelerationFramework


@pytest.fixture
def config():
    return {"plugins": {"training": {"attention": {"padding_free": {}}}}}


@pytest.fixture
def unpad(config):
    """Patches a model in place, and gives a function that reads the patches' records."""

    def apply(model):
        framework = AccelerationFramework(config)
        framework.augmentation(model)
        return lambda: framework.report()["PaddingFreePlugin"].patches

    return apply


@pytest.fixture(params=["reference", "native"])
def backend(request, monkeypatch):
    monkeypatch.setenv("TRAINBOOST_BACKEND", request.param)
    return request.param
