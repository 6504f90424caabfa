"""The C++ functions of torch that the kit's csrc/allocator.cpp calls, in the order of its struct `Torch`."""

import ctypes

import torch

CHECKED_VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
"""A wrong guess at torch's layouts would crash. Add a version once kit/tests/test_buffers.py passes on it."""

SYMBOLS = (
    "_ZN3c1015GetCPUAllocatorEv",
    "_ZN3c1022GetDefaultCPUAllocatorEv",
    "_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh",
    "_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE",
    "_ZN3c1022memoryProfilingEnabledEv",
    "_ZN5torch8autograd25get_current_graph_task_idEv",
)


def allocator_functions() -> "ctypes.Array[ctypes.c_void_p]":
    """Raises an `AttributeError` if one has moved."""
    library = ctypes.CDLL(torch._C.__file__)  # a lookup also searches the libraries that this one links to
    return (ctypes.c_void_p * len(SYMBOLS))(*(ctypes.cast(library[name], ctypes.c_void_p) for name in SYMBOLS))
