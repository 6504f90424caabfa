import json
import shutil

import pytest
from trl import SFTTrainer

from trainboost_cli.main import main
from trainboost_kit.host.commands import split_flags
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer


def replacing_repeats(*argv):
    """A test's flags replace a fixture's, where the command would refuse the second."""
    last = {words[0]: words for words in split_flags([*map(str, argv)])}
    return [word for words in last.values() for word in words]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "sums.jsonl"
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{n} + {n}?"}],
            "completion": [{"role": "assistant", "content": str(2 * n)}],
        }
        for n in (3**power for power in range(12))
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def allocator_calls(monkeypatch):
    """The real call would last for the rest of the test process."""
    calls = []
    for choice in ("keep", "return"):
        monkeypatch.setattr(
            f"trainboost_cli.run.building.{choice}_freed_memory", lambda choice=choice: calls.append(choice)
        )
    return calls


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, allocator_calls):
    """Runs a command in an empty folder, and gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        capsys.readouterr()
        try:
            status = main([str(arg) for arg in argv])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def job(model, data):
    return ["--model", model, "--data", data, "--per_device_train_batch_size", 3]


@pytest.fixture
def train(cli, job):
    """Seven steps over two epochs, with dropout, Adam and a schedule."""
    flags = [*job, "--use_peft", "--lora_dropout", 0.2, "--learning_rate", 0.01, "--max_steps", 7, "--output"]

    def run(output, *more):
        return cli("train", *replacing_repeats(*flags, output, *more))

    run.flags = [str(flag) for flag in flags]
    return run


@pytest.fixture(scope="session")
def finished_runs():
    return {}


@pytest.fixture
def trained(train, finished_runs, tmp_path_factory):
    """Puts a finished run of `train` into a folder. A run with the same flags is made only once."""

    def copy(output, *flags):
        if flags not in finished_runs:
            status, _, error = train(folder := tmp_path_factory.mktemp("finished"), *flags)
            assert status == 0, error
            finished_runs[flags] = folder
        shutil.copytree(finished_runs[flags], output)

    return copy


@pytest.fixture
def during_step(monkeypatch):
    """Calls a function with the trainer, once, before that step's forward."""

    def plant(step, function):
        stock, left = SFTTrainer.training_step, [function]

        def training_step(trainer, *args, **kwargs):
            if trainer.state.global_step + 1 == step and left:
                left.pop()(trainer)
            return stock(trainer, *args, **kwargs)

        monkeypatch.setattr(SFTTrainer, "training_step", training_step)

    return plant
