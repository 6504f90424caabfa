import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys, trainboost
assert sys.argv[1] == "system" or trainboost.keep_freed_memory()
bytearray(100 << 20)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytearray(100 << 20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_kept_memory_is_not_faulted_in_again():
    system, keep = (int(subprocess.check_output([sys.executable, "-c", PROGRAM, mode])) for mode in ("system", "keep"))
    assert keep < 10 < system
