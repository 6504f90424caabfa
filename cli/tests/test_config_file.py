"""A value in the --config file means what the same flag would."""

import re
from pathlib import Path

import pytest

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import read_values
from trainboost_cli.job.flags import add_launch_flags, add_run_flags, job_parser, read_flags
from trainboost_cli.run import launch


@pytest.fixture
def read(tmp_path):
    def run(text, *flags):
        add_run_flags(parser := job_parser("train", ""))
        add_launch_flags(parser)
        Path(tmp_path / "job.yaml").write_text(f"model: any\ndata: any\n{text}")
        settings, rest = read_flags(parser, ["--config", str(tmp_path / "job.yaml"), *flags])
        return launch.take_settings(parser, settings), read_values(settings, rest)

    return run


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("save_strategy: no", "--save_strategy no"),
        ("accel: off", "--accel none"),
        ("output: 007\nrun_name: 1.10", "--output 007 --run_name 1.10"),
        ("learning_rate: 2e-4\nlora_r: 8.0", "--learning_rate 2e-4 --lora_r 8"),
        ('packing: "false"\nuse-peft: on\noverwrite: "true"', "--packing false --use_peft --overwrite"),
        ("lora_target_modules: all-linear\nadd_tokens: [1, no]", "--lora_target_modules all-linear --add_tokens 1 no"),
        ("mixed_precision: bf16\nnproc_per_node: 2\nstandalone: true", "--bf16 --nproc 2"),
        (
            "num_processes: 4\nnum_machines: 2\nmachine_rank: 1\nmain_process_ip: a",
            "--nproc 2 --nnodes 2 --node_rank 1 --master_addr a",
        ),
    ],
)
def test_a_value_equals_its_flag(read, text, flags):
    assert repr(read(text)[0]) == repr(read("", *flags.split())[0])
    assert read(text)[1] == read("", *flags.split())[1]


def test_what_only_a_file_can_say(read):
    ranks, values = read('max_length: null\noverwrite: "false"\nmodel_init_kwargs: {a: no}\nnproc: 2\nmax_restarts: 3')
    assert (values["max_length"], values["overwrite"], values["model_init_kwargs"]) == (None, False, {"a": False})
    assert ranks["max_restarts"] == "3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora_r: 8.5", "lora_r is '8.5'. It must be a whole number"),
        ("packing: perhaps", "packing is 'perhaps'. It must be true or false"),
        ("allocator: big", "one of keep, return, system"),
        ("learning_rat: 1\nlora_rank: 2", r"(?s)learning_rat\. Did you mean learning_rate.*lora_rank\. Use lora_r\."),
        ("lora-r: 8\nlora_r: 4", "sets both 'lora-r' and 'lora_r'"),
        ("seed: 1\nseed: 2", "line 4"),
        ("accelerate_config: zero3", "Set 'nproc' in its place"),
    ],
)
def test_a_bad_value_is_named(read, text, message):
    with pytest.raises(ConfigurationError, match=message):
        read(text)


def test_unknown_keys_are_named_before_a_missing_model(cli):
    Path("job.yaml").write_text("base_model: any\nsequence_len: 64\nnproc: 2")
    assert re.search(r"(?s)file: base_model\..*file: sequence_len\.", error := cli("train", "--config", "job.yaml")[2])
    assert "nproc" not in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data a --dataset_name=b", "all of its values"),
        ("--config other.yaml", "job.yaml would not be read"),
        ("--add_tokens a --add_tokens b", "all of its values"),
        ("--lora_target_modules q_proj --lora-target-modules v_proj", "all of its values"),
        ('--model_init_kwargs {"a":1} --model_init_kwargs {"b":1}', "all of its values"),
    ],
)
def test_an_input_or_a_list_given_twice_is_refused(read, flags, message):
    with pytest.raises(ConfigurationError, match=f"is given twice.*{message}"):
        read("", *flags.split())


def test_a_setting_given_twice_is_overridden_aloud(read, capsys):
    assert read("seed: 1", "--seed", "2", "--seed", "3", "--data", "a", "--data", "a")[1]["seed"] == 3
    assert capsys.readouterr().err == "--seed is given twice. The last one counts.\n"
