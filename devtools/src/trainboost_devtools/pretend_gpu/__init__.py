"""A simulated GPU: real `cuda:N` tensors whose memory is the host's, on a machine that has no GPU.

Mixing devices fails as on a GPU, backward runs in autograd's device threads, and Triton's Python launch path is the
real one. It shows logic, launches, waits and host time. It shows nothing of kernel speed, races or CUDA's numerics.

It has to be there before torch is imported, so it takes a process of its own: `python -m` this package, or `call`.
"""

from trainboost_devtools.pretend_gpu.building import find_problem
from trainboost_devtools.pretend_gpu.counts import Counts, Wait, counting
from trainboost_devtools.pretend_gpu.forking import call
from trainboost_devtools.pretend_gpu.installing import Machine, install, is_installed
from trainboost_devtools.pretend_gpu.timing import host_time, kernel_time

__all__ = [
    "Counts",
    "Machine",
    "Wait",
    "call",
    "counting",
    "find_problem",
    "host_time",
    "install",
    "is_installed",
    "kernel_time",
]
