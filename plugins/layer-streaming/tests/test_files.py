"""Files that are missing, truncated or changed, and `trainboost shard`."""

import json
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from trainboost import ConfigurationError, TrainboostError
from trainboost_kit.models.weights_files import INDEX_NAME, CheckpointError, WeightsFile, read_entries
from trainboost_streaming.commands import shard

TOKENS = torch.tensor([[5, 6, 7]])
KEY = "model.layers.1.mlp.down_proj.weight"


def rewrite(path):
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-2] + b"\x01\x01")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1))


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 100),
    "changed": rewrite,
}


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_after_the_load_is_named_from_the_prefetch_thread(damage, folder, streamed, monkeypatch):
    model, path = streamed(folder)[0], read_entries(str(folder))[KEY].span.file.path
    model(TOKENS)
    failed_in, read_into = [], WeightsFile.read_into

    def spy(file, offset, buffer):
        try:
            read_into(file, offset, buffer)
        except CheckpointError:
            failed_in.append(threading.current_thread().name)
            raise

    monkeypatch.setattr(WeightsFile, "read_into", spy)
    DAMAGE[damage](path)
    with pytest.raises(CheckpointError, match=f"{path} .*{damage}"):
        model(TOKENS)
    assert failed_in[0].startswith("trainboost-prefetch")


def test_the_model_runs_again_once_a_missing_file_is_back(folder, streamed):
    model, path = streamed(folder)[0], read_entries(str(folder))[KEY].span.file.path
    expected, away = model(TOKENS).logits, path.rename(folder / "away")
    with pytest.raises(CheckpointError):
        model(TOKENS)
    away.rename(path)
    assert torch.equal(model(TOKENS).logits, expected)


@pytest.mark.parametrize(
    "damage", [DAMAGE["missing"], DAMAGE["truncated"], lambda path: path.write_text("version https://git-lfs")]
)
def test_damage_before_the_load_is_named(damage, folder, streamed):
    damage(path := read_entries(str(folder))[KEY].span.file.path)
    with pytest.raises(CheckpointError, match=str(path)):
        streamed(folder)


def test_a_checkpoint_that_lacks_weights_or_safetensors_is_refused(folder, streamed):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 3}))
    with pytest.raises(TrainboostError, match=r"lacks \d+ weights"):
        streamed(folder)
    (folder / INDEX_NAME).unlink()
    with pytest.raises(CheckpointError, match="Only safetensors"):
        streamed(folder)


def run_shard(source, output):
    return shard.run(["--model", str(source), "--output", str(output)])


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_shard_writes_a_file_for_each_layer_that_stock_transformers_opens(folder, streamed, tmp_path):
    before = contents(folder)
    run_shard(folder, tmp_path / "out")
    assert contents(folder) == before
    places = json.loads((tmp_path / "out" / INDEX_NAME).read_text())["weight_map"]
    assert {places[key] for key in places if ".layers.1." in key} == {"model.layers.0001.safetensors"}
    assert len(set(places.values())) == 3
    ours, stock = (AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (tmp_path / "out", folder))
    torch.testing.assert_close(ours, stock, atol=0, rtol=0)
    assert torch.equal(*(streamed(each)[0](TOKENS).logits for each in (tmp_path / "out", folder)))


def test_shard_resumes_where_it_was_interrupted(folder, tmp_path, monkeypatch, capsys):
    output, read_into, last = tmp_path / "out", WeightsFile.read_into, read_entries(str(folder))[KEY].span

    def interrupted(file, offset, buffer):
        if (file, offset) == last[:2]:
            raise KeyboardInterrupt
        read_into(file, offset, buffer)

    with monkeypatch.context() as patch:
        patch.setattr(WeightsFile, "read_into", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run_shard(folder, output)
    assert not (output / INDEX_NAME).exists()
    first = contents(output)["model.layers.0000.safetensors"]
    run_shard(folder, output)
    assert "Wrote 2 weights files" in capsys.readouterr().out
    assert contents(output)["model.layers.0000.safetensors"] == first
    run_shard(folder, tmp_path / "unbroken")
    assert {name: data for name, (data, _) in contents(output).items()} == {
        name: data for name, (data, _) in contents(tmp_path / "unbroken").items()
    }
    rewrite(last.file.path)
    with pytest.raises(ConfigurationError, match="other weights"):
        run_shard(folder, output)


def test_shard_refuses_before_it_writes(folder, tmp_path, monkeypatch):
    for output, message in ((folder, "never changed"), (folder / "inner", "never changed"), (tmp_path, "in use")):
        with pytest.raises(ConfigurationError, match=message):
            run_shard(folder, output)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ConfigurationError, match="Free some space"):
        run_shard(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
