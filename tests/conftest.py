import json
import os
import re
from pathlib import Path

import pytest

from trainboost_kit.testing.pretend_gpu.installing import State

ROWS = [
    {
        "prompt": [{"role": "user", "content": f"{n} + {n}?"}],
        "completion": [{"role": "assistant", "content": str(2 * n)}],
    }
    for n in (3**power for power in range(12))
]


class Printed(str):
    @property
    def backends(self):
        """For each patch that ran, what ran it."""
        return dict(re.findall(r"^ +(\w+): .*, ran [\d,]+ times?(?: \((.*)\))?$", self, re.MULTILINE))


@pytest.fixture
def stubs_allowed(monkeypatch):
    """Stubbed kernels leave zeros, which the unpadding's comparison of whole models would refuse."""
    if State.machine.triton == "stub":
        monkeypatch.setattr("trainboost_padding_free.patches.checks.near", lambda *args: True)


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs `trainboost` beside sums.jsonl, and gives what it printed. A family's name as --model is a tiny model."""
    from accelerate.state import AcceleratorState

    from trainboost_cli.main import main
    from trainboost_kit.testing.models import FAMILIES, MIXTURES, tiny_model, tiny_tokenizer

    monkeypatch.chdir(tmp_path)
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))

    def run(line, status=0):
        for family in {*FAMILIES, *MIXTURES} & set(line.split()):
            if not Path(family).exists():
                for part in (tiny_model(family, hidden_size=32, intermediate_size=64, head_dim=8), tiny_tokenizer()):
                    part.save_pretrained(family)
        AcceleratorState._reset_state(reset_partial_state=True)  # it remembers the last run's device and precision
        for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("TRAINBOOST_DEBUG", "" if status else "1")
        capfd.readouterr()
        found, printed = main(line.split()), Printed("".join(capfd.readouterr()))
        assert found == status, printed
        return printed

    return run
