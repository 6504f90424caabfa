import re
from pathlib import Path

import pytest

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import make_job, read_values
from trainboost_cli.job.flags import job_parser, read_flags
from trainboost_cli.job.key_names import EQUIVALENTS, NOT_NEEDED

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/migrating.md").read_text()


def values_of(*flags):
    return read_values(*read_flags(job_parser("train", ""), [*map(str, flags)]))


def advice(*flags):
    with pytest.raises(ConfigurationError) as found:
        values_of(*flags)
    return dict(re.findall(r"Unknown [^:]*: (\S+)\. (.*)", str(found.value)))


def write(path, keys):
    path.write_text("model: any/model\ndata: any/data\n" + "".join(f"{key}: 1\n" for key in keys))
    return path


def test_each_key_of_the_page_is_answered_as_the_page_says(tmp_path):
    rows = re.findall(r"^\|([^|]*\|[^|]*)\| `(\w+)` \|", PAGE, re.MULTILINE)
    expected = {key: f"Use {ours}." for theirs, ours in rows for key in re.findall(r"`(\w+)`", theirs)}
    removed = re.findall(r"^\|([^|]*)\|", PAGE.split("## Keys to remove")[1].split("##")[0], re.MULTILINE)
    expected |= dict.fromkeys(re.findall(r"`(\w+)`", "".join(removed)), "trainboost doesn't need it")
    assert {"val_set_size", "cutoff_len", *NOT_NEEDED} <= expected.keys()
    found = advice("--config", write(tmp_path / "job.yaml", expected))
    assert {key: text[: len(expected[key])] for key, text in found.items()} == expected


def test_every_key_that_is_advised_exists(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("".join(f"{key}: null\n" for key in [*EQUIVALENTS, "absent"]))
    flags = "--model", "any/model", "--data", "any/data", "--eval_fraction", 0
    assert advice("--config", path, *flags).keys() == {"beta", "absent"}
    assert "beta" in values_of("--method", "dpo", *flags)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--val_set_size", "Use --eval_fraction."),
        ("--max-seq-length", "Use --max_length."),
        ("--leraning_rate", "Did you mean --learning_rate?"),
        ("--epochs", "Did you mean --num_train_epochs?"),
        ("--max_samples", "--help_all"),
        ("--eval_sample_size", "--help_all"),
    ],
)
def test_only_a_near_name_is_suggested(flag, expected):
    assert advice("--model", "any/model", "--data", "any/data", flag, 1)[flag].startswith(expected)


def test_the_pages_file_is_a_job(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "job.yaml").write_text(re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[0])
    job = make_job(values_of("--config", tmp_path / "job.yaml", "--model", tmp_path))
    assert (job.args.get_warmup_steps(50), job.peft_config().lora_dropout) == (5, 0.05)
