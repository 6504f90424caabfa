import subprocess
import sys

import pytest
import torch

from trainboost_kit.host import memory
from trainboost_kit.host.memory import MIB


def cgroup(folder, names, limit, usage, stat):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in zip((*names, "memory.stat"), (limit, usage, stat), strict=True):
        (folder / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("line", "base", "names", "prefix"),
    [
        ("0::/job/step/hidden", "", ("memory.max", "memory.current"), ""),
        ("4:memory:/job/step/hidden", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
    ids=["v2", "v1"],
)
def test_every_cgroup_above_the_process_limits_it_but_cached_files_dont(tmp_path, line, base, names, prefix):
    (tmp_path / "membership").write_text(f"3:cpuset:/\n{line}\n")
    cgroup(tmp_path / base, names, "max", 5000, "anon 1")
    cgroup(tmp_path / base / "job", names, 1000, 900, f"{prefix}active_file 100\n{prefix}inactive_file 200")
    cgroup(tmp_path / base / "job/step", names, 2000, 10, "anon 1")
    assert [*memory._cgroup_rooms(tmp_path / "membership", tmp_path, resident=50)] == [1950, 400]


def test_ranks_share_their_host(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 8 << 40)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.usable_memory(torch.device("cpu")) >> 40 == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems don't enforce it")
def test_a_limit_on_the_address_space_counts():
    program = (
        "import psutil, torch; from trainboost_kit.host.memory import free_memory; process = psutil.Process()\n"
        f"process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + {100 * MIB},) * 2)\n"
        "print(free_memory(torch.device('cpu')))"
    )
    assert 90 * MIB < int(subprocess.check_output([sys.executable, "-c", program], timeout=120)) <= 100 * MIB


@pytest.mark.slow
@pytest.mark.pretend_gpu(triton="off")
def test_a_gpus_fraction_for_the_process_counts(monkeypatch):
    device = torch.device("cuda", 0)
    whole = memory.usable_memory(device)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 0.25)
    assert memory.usable_memory(device) == pytest.approx(whole / 4, rel=0.01)
