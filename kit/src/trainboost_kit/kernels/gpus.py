"""OLD: use `devices`."""

from trainboost_kit.kernels import devices
from trainboost_kit.kernels.devices import Hardware as Gpu

__all__ = ["Gpu", "describe"]
describe = devices.describe
