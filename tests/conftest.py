import copy
import json
import os
import re
from pathlib import Path

import pytest

from trainboost_devtools.pretend_gpu.installing import State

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
    """Stubbed kernels leave zeros, which the unpadding's comparison of whole models would refuse, as would a run."""
    if State.machine.triton == "stub":
        monkeypatch.setattr("trainboost_padding_free.patches.checks.near", lambda *args: True)
        monkeypatch.setattr("trainboost_cli.run.learning.Learning._reason", lambda *args: None)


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


_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
_DELTA_RULE = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "rms_norm_eps": 1e-3}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# Each type's kind of tokenizer, and settings like those of its published models.
EXPORTED = {
    "llama": ("llama3", {"rope_parameters": _LLAMA_3 | {"original_max_position_embeddings": 32}}),
    "mistral": ("sentencepiece", {"sliding_window": None}),
    "qwen2": (
        "qwen2",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    ),
    "qwen3": ("qwen2", {"head_dim": 128}),
    "qwen3_5_text": ("qwen2", {**_DELTA_RULE, "head_dim": 256}),
    "gemma3_text": (
        "gemma",
        {
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "layer_types": None,
            "num_hidden_layers": 6,
            "rope_parameters": _GEMMA_ROPE,
        },
    ),
    "granite": ("digits apart", {}),
}


@pytest.fixture(params=EXPORTED)
def exported_type(request):
    return request.param


@pytest.fixture
def exportable(tmp_path):
    """Saves a small model that a GGUF file can hold, under its type's name with `-dense`."""
    from trainboost_kit.testing.models import tiny_model
    from trainboost_kit.testing.vocabularies import SIZE, trained_tokenizer

    def save(family="llama", **overrides):
        (style, settings), folder = EXPORTED[family], tmp_path / f"{family}-dense"
        sizes = {"vocab_size": SIZE, "hidden_size": 256, "intermediate_size": 256, "eos_token_id": [4, 2]}
        for part in (tiny_model(family, **copy.deepcopy(sizes | settings | overrides)), trained_tokenizer(style)):
            part.save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def without_llama_cpp(monkeypatch):
    monkeypatch.setattr("trainboost_peft.exporting.llama_cpp.is_installed", lambda program: False)


@pytest.fixture
def llama_cpp(monkeypatch):
    """The folder of its programs, which is then on the PATH."""
    folder = Path(__file__).parents[1] / ".venv/oracles/llama.cpp/bin"
    if not folder.exists():
        pytest.skip("scripts/test --all installs llama.cpp, where there is micromamba, mamba or conda")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{folder}")
    return folder
