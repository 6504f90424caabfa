"""A run shows its data, one bar and its result."""

import re

import pytest


def test_a_run_is_calm_unless_verbose(train, data):
    flags = ["--max_steps", 2, "--logging_steps", 1, "--eval_data", data, "--overwrite"]
    _, out, error = train("run", *flags)
    assert (out.count("Before training"), "{'" in out, "Not accelerated" in out) == (1, False, False)
    assert re.search(r"2/2, loss [\d.]+, [\d,]+ tokens/s, 00:00 left", error)
    assert all("left" in line for line in re.split("[\r\n]", error) if line.strip()), error
    _, out, error = train("run", *flags, "--verbose")
    assert "{'loss'" in out
    assert "Loading weights" in error
    assert "step 2 of 2: loss" in train("run", *flags, "--disable_tqdm", "true")[1]


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        (["--label_smoothing_factor", 0.1], "lm_head, where label_smoothing_factor needs the full logits"),
        (["--use_dora"], "lora, where the adapter is a LoRA variant"),
        (["--add_tokens", "<x>"], "lm_head, where the head is adapted"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_setting_that_turns_a_fast_path_off_is_told_before_step_1(train, during_step, capsys, flags, notice):
    printed = []
    during_step(1, lambda trainer: printed.append(capsys.readouterr().out))
    assert train("run", "--max_steps", 1, *flags)[0] == 0
    assert f"Not accelerated: {notice}" in printed[0]


def test_dropping_the_last_batch_drops_no_held_out_row_and_never_all_rows(train):
    flags = ["--dataloader_drop_last", "--max_steps", 1]
    assert "one takes 20 rows, and the data has 12" in train("run", *flags, "--per_device_train_batch_size", 20)[2]
    assert "held-out loss" in train("run", *flags, "--eval_fraction", 0.25)[1]
