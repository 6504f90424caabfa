"""Rows with pictures, from the file to the model that is shipped."""

import base64
import csv
import http.server
import json
import re
import shutil
import threading
from functools import partial
from pathlib import Path

import datasets
import pytest
from PIL import Image
from safetensors.torch import load_file

from trainboost import ConfigurationError
from trainboost_cli.job.arguments import make_job, read_values
from trainboost_cli.job.data import load_splits
from trainboost_cli.job.loading import read_config, read_data
from trainboost_cli.job.pictures import settings_for
from trainboost_cli.job.rendering import Template
from trainboost_kit.testing.models import tiny_tokenizer
from trainboost_kit.testing.vision import save_with_processor

TOKENIZER = tiny_tokenizer()
PROMPT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Colour?"}]}]
ANSWER = {"role": "assistant", "content": "red"}


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    save_with_processor(folder := tmp_path_factory.mktemp("vision"))
    return folder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The red picture lies on its side, as a phone stores it."""
    monkeypatch.chdir(tmp_path)
    Path("data/shots").mkdir(parents=True)
    (exif := Image.Exif())[0x112] = 6
    Image.new("RGB", (12, 8), "red").save("data/shots/red.jpg", exif=exif)
    Image.new("RGB", (8, 8), "blue").save("data/shots/blue.png")
    with Path("data/rows.csv").open("w", newline="") as file:
        rows = [(f"shots/{name}", "Colour?", name[:-4], "grey") for name in ("red.jpg", "blue.png") * 2]
        csv.writer(file).writerows([("Image", "question", "answer", "worse"), *rows])


def splits_of(data, *flags, **settings):
    """With no length limit, since a tokenizer can't count a picture's tokens."""
    job = make_job(read_values({"model_name_or_path": "m", "dataset_name": str(data), **settings}, list(flags)))
    job.reader.pictures, job.args.max_length = settings_for(job, TOKENIZER, None), None
    return load_splits(job, TOKENIZER, Template(TOKENIZER, None))


def load(data, *flags, **settings):
    return splits_of(data, *flags, **settings).train


def write(*rows, name="data/rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def asking(source):
    parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "Colour?"}]
    return {"messages": [{"role": "user", "content": parts}, ANSWER]}


def parquet():
    picture = {"bytes": Path("data/shots/red.jpg").read_bytes(), "path": "lost.jpg"}
    datasets.Dataset.from_list([{"image": picture, "question": "Colour?", "answer": "red"}]).to_parquet("rows.parquet")
    return "rows.parquet"


SHAPES = {
    "csv": lambda: "data/rows.csv",
    "windows": lambda: write({"image_path": " shots\\red.jpg", "question": "Colour?", "answer": "red"}),
    "plain": lambda: write({"images": ["shots/red.jpg"], "prompt": "Colour?", "completion": "red"}),
    "metadata": lambda: (
        Path(
            write({"file_name": "red.jpg", "query": "Colour?", "output": "red"}, name="data/shots/metadata.jsonl")
        ).parent
    ),
    "openai": lambda: write(asking("shots/red.jpg")),
    "inline": lambda: write(
        asking(f"data:image/jpeg;base64,{base64.b64encode(Path('data/shots/red.jpg').read_bytes()).decode()}")
    ),
    "sharegpt": lambda: write(
        {"conversations": [{"from": "human", "value": "<image>\nColour?"}, ANSWER], "images": ["shots/red.jpg"]}
    ),
    "trl": lambda: write({"messages": [*PROMPT, ANSWER], "images": ["shots/red.jpg"]}),
    "value": lambda: write(
        {"messages": [{**PROMPT[0], "content": [{"type": "image_url", "value": "shots/red.jpg"}, "Colour?"]}, ANSWER]}
    ),
    "any suffix": lambda: write(
        {"file_name": str(Path("data/shots/red.jpg").rename("data/red.01").name), "query": "Colour?", "output": "red"}
    ),
    "parquet": parquet,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_upright_row(shape):
    row = load(SHAPES[shape]())[0]
    assert (row.get("messages") or row["prompt"])[:1] == PROMPT
    assert [each.size for each in row["images"]] == [(8, 12)]


@pytest.mark.parametrize("names", [("\xe9.png", "e\u0301.png"), ("e\u0301.png", "\xe9.png")])
def test_a_path_may_write_its_accents_either_way(names):
    Path("data/shots/blue.png").rename(f"data/{names[0]}")
    assert load(write({"image": names[1], "caption": "blue"}))[0]["images"][0].size == (8, 8)


def test_a_lone_text_is_a_caption_and_text_alone_stays_text():
    assert load(write({"image": "shots/red.jpg", "caption": "red"}))[0]["completion"] == [ANSWER]
    assert load(write({"text": "red"})).column_names == ["text"]
    mixed = write({"question": "Colour?", "answer": "none"}, {"image": "shots/red.jpg", "question": "Q", "answer": "A"})
    assert [len(each) for each in load(mixed)["images"]] == [0, 1]


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        ("shots/green.png", "doesn't exist"),
        ("rows.csv", "is damaged, or is none of"),
        ("cut.png", "is damaged"),
        ("huge.png", "Scale it down"),
        ("http://127.0.0.1:9/red.jpg", "Add --fetch_images"),
        (["shots/red.jpg"] * 2, "places for 1 pictures, such as <image>, but lists 2"),
    ],
)
def test_a_bad_picture_is_named_with_its_row(picture, message):
    Image.effect_noise((64, 64), 50).save("data/cut.png")
    Path("data/cut.png").write_bytes(Path("data/cut.png").read_bytes()[:900])
    Image.new("1", (9000, 9000)).save("data/huge.png")
    rows = ({"image": each, "question": "<image>Q", "answer": "A"} for each in ("shots/red.jpg", picture))
    with pytest.raises(ConfigurationError, match=f"rows.jsonl, line 2 .*{message}"):
        load(write(*rows))


def drawing(mode, ink, paper):
    picture = Image.new(mode, (2, 1), paper)
    picture.putpixel((0, 0), ink)
    return picture


@pytest.mark.parametrize(
    ("picture", "greys"),
    [
        (drawing("I;16", 0, 65535), [0, 255]),
        (drawing("I;16", 1000, 4000), [2, 130]),
        (drawing("I;16", 3000, 3001), [6, 134]),
        (drawing("I;16", 60000, 60001), [116, 244]),
        (drawing("I;16", 60000, 60000), [233, 233]),
        (drawing("I", -70_000, 70_000), [0, 255]),
        (drawing("F", 0.25, 0.5), [42, 170]),
        (drawing("RGBA", (0, 0, 0, 255), (0, 0, 0, 0)), [0, 255]),
        (drawing("LA", (255, 255), (255, 0)), [255, 0]),
        (drawing("CMYK", (0, 0, 0, 255), (0, 0, 0, 0)), [0, 255]),
        (drawing("L", 10, 20), [10, 20]),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_a_picture_keeps_its_content_in_any_mode(picture, greys):
    picture.save("data/scan.tif")
    (found,) = load(write({"image": "scan.tif", "caption": "a dot"}))[0]["images"]
    assert [found.getpixel((x, 0)) for x in range(2)] == [(each,) * 3 for each in greys]


@pytest.mark.parametrize(("flags", "before"), [([], 1), (["--dataset_streaming"], 1), (["--dataset_streaming"], 3)])
def test_a_message_of_weight_0_beside_pictures_is_refused(vision_model, monkeypatch, flags, before):
    monkeypatch.setattr("trainboost_cli.job.reading.STREAM_SAMPLE", 2)
    monkeypatch.setattr("trainboost_cli.job.data.STREAM_SAMPLE", 2)
    row = asking("shots/blue.png")
    data = write(*[row] * before, {"messages": [*row["messages"], {**ANSWER, "weight": 0}]})
    settings = {"model_name_or_path": str(vision_model), "dataset_name": data, "max_steps": 1}
    job = make_job(read_values(settings, flags))
    with pytest.raises(ConfigurationError, match=f"weight 0.* line {before + 1}"):
        list(read_data(job, read_config(job))[1].train)


def test_the_digest_follows_the_pictures_content_alone():
    def digest(*names):
        return splits_of(write(*({"image": name, "caption": "c"} for name in names))).pictures_digest

    first = digest("shots/red.jpg", "shots/blue.png")
    shutil.copy("data/shots/blue.png", "data/copy.png")
    assert digest("shots/red.jpg", "copy.png") == first != digest("copy.png", "shots/red.jpg")
    Image.new("RGB", (8, 8), "green").save("data/copy.png")
    assert digest("shots/red.jpg", "copy.png") != first
    assert digest(None) == ""


def test_pictures_in_a_column_of_another_name_are_not_passed_over():
    Path("data/rows.csv").write_text("screen,question,answer\nshots/red.jpg,Colour?,red\n")
    with pytest.raises(ConfigurationError, match=r"line 2 has a picture in 'screen'.* --image_column screen"):
        load("data/rows.csv")
    assert len(load("data/rows.csv", image_column="screen")[0]["images"]) == 1
    assert "images" not in load("data/rows.csv", prompt_column=["question"], completion_column="answer")[0]


def test_a_picture_that_has_gone_since_the_last_run_is_named():
    load("data/rows.csv")
    Path("data/shots/blue.png").unlink()
    with pytest.raises(ConfigurationError, match="line 3 has the picture shots/blue"):
        load("data/rows.csv")


def test_a_url_is_fetched_when_asked():
    handler = partial(http.server.SimpleHTTPRequestHandler, directory="data")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        rows = load(write(asking(f"http://127.0.0.1:{server.server_port}/shots/red.jpg")), fetch_images=True)
    assert rows[0]["images"][0].size == (8, 12)


@pytest.fixture
def run(cli, vision_model):
    def run(line, status=0):
        job = f"--model {vision_model} --use_peft --lora_target_modules all-linear"
        job += "" if "--data" in line else " --data data/rows.csv"
        found, out, error = cli(*line.replace("JOB", f"{job} --per_device_train_batch_size 2").split())
        assert found == status, error
        return out + error

    return run


@pytest.mark.parametrize(
    "flags", ["", *(pytest.param(each, marks=pytest.mark.slow) for each in ("--load_in_4bit", "--memory_budget 2GiB"))]
)
def test_train_generate_and_merge(run, flags):
    printed = run(f"train JOB --max_steps 2 --learning_rate 0.01 --eval_fraction 0.25 --output run {flags}")
    assert "(a picture of " in printed
    assert "distinct_pictures: 1 module, ran" in printed
    assert 'src="data:image/jpeg' in Path("run/report.html").read_text()
    run("merge --model run --output merged")
    ask = "generate --prompt Colour? --max_new_tokens 6 --image data/shots/red.jpg --model"
    answers = [run(f"{ask} {name}").split("\n")[0] for name in ("run", "merged")]
    assert answers[0] == answers[1] != run(f"{ask} run".replace("--image data/shots/red.jpg", "")).split("\n")[0]


@pytest.mark.parametrize(
    "flags",
    [
        "--method dpo --prompt_column question --chosen_column answer --rejected_column worse",
        "--method grpo --num_generations 2 --max_completion_length 3 --reward_funcs think_format_reward",
        pytest.param("", marks=pytest.mark.slow),
    ],
    ids=["dpo", "grpo", "sft"],
)
def test_verify(run, flags):
    printed = run(
        f'verify JOB {flags} --generation_kwargs {{"suppress_tokens":[133]}}'
        if "grpo" in flags
        else f"verify JOB {flags}"
    )
    assert "OK: " in printed
    assert "unpadding: 1 module, ran" in printed


def test_plan_and_refusals(run, vision_model):
    assert "in full fine-tuning" in run(f"plan --model {vision_model} --data data/rows.csv")
    assert "fits" in run("plan JOB")
    assert "which --max_length 4 would cut" in run("train JOB --max_length 4", status=2)
    assert "no --packing for rows with pictures" in run("train JOB --packing", status=2)


def test_a_row_whose_picture_would_be_cut_is_left_out(run):
    rows = [{"image": "shots/red.jpg", "question": "x" * n + "<image>", "answer": "A" * 40} for n in (1, 30)]
    job = f"train JOB --data {write(*rows)} --max_length 24 --max_steps 1"
    assert "would cut in 1 of 2 rows. The first is data/rows.jsonl, line 2" in run(job, status=2)
    assert "rows: 1\n" in run(f"{job} --accept_data_loss")


@pytest.mark.parametrize("method", ["grpo", pytest.param("rloo --beta 0.1", marks=pytest.mark.slow)])
def test_only_some_prompts_have_pictures(run, method):
    rows = [{"question": "Colour?", "images": each} for each in ([], ["shots/red.jpg"], ["shots/blue.png"] * 3, None)]
    Path("pay.py").write_text("def varied(completions, **rest):\n    return [n % 2 for n in range(len(completions))]")
    flags = '--num_generations 2 --max_completion_length 3 --generation_kwargs {"suppress_tokens":[133]}'
    flags += " --steps_per_generation 4"  # as many pictures as rows; the model refuses a row with another's
    run(f"{method} JOB --data {write(*rows)} {flags} --reward_funcs pay.py:varied --max_steps 4")


def test_rows_of_other_shapes_join_those_with_pictures():
    rows = load(write({"text": "plain"}, asking("shots/red.jpg"), {"prompt": "Q", "completion": "red"}))
    assert [(row["messages"][-1]["content"], len(row["images"])) for row in rows][::2] == [("plain", 0), ("red", 0)]
    assert (rows[1]["messages"][:1], len(rows[1]["images"])) == (PROMPT, 1)


def test_a_plan_counts_large_pictures(run):
    def needs():
        return float(re.search(r"^>.* ([\d.]+) GB +fits", run("plan JOB --device cpu --memory 8GB"), re.M)[1])

    small = needs()
    Image.new("1", (6000, 4000)).save("data/shots/blue.png")
    assert needs() - small > 2 * 6000 * 4000 * 4 / 1e9  # as Pillow holds a batch of them


def test_text_needs_no_picture_library(run, monkeypatch):
    def fail(*args, **kwargs):
        raise ImportError("it requires the PIL library")

    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", fail)
    assert "u:Colour?" in run(f"train JOB --max_steps 1 --data {write({'question': 'Colour?', 'answer': 'red'})}")
    assert "pip install torchvision" in run("train JOB --output other", status=2)


@pytest.mark.slow
def test_bench_says_when_its_steps_see_a_picture_again(cli, vision_model):
    job = ["--model", vision_model, "--data", "data/rows.csv", "--per_device_train_batch_size", 2]
    status, out, _ = cli("bench", *job, "--steps", 2, "--rounds", 1, "--only", "trainboost")
    assert status == 0
    assert "To time a first epoch" in out


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_that_reuses_a_frozen_towers_features_resumes_exactly(run, vision_model, dtype):
    """The rows have none, one and two pictures."""
    shots = [[], ["shots/red.jpg"], ["shots/blue.png"], ["shots/red.jpg", "shots/blue.png"]]
    rows = write(*({"images": each, "question": "Colour?", "answer": "red"} for each in shots * 2))
    job = f"train --model {vision_model} --data {rows} --use_peft --lora_target_modules .*text_model.*_proj"
    job += f" --dtype {dtype} --per_device_train_batch_size 2 --max_steps 8 --save_steps 5 --learning_rate 0.01"
    run(f"{job} --output whole")
    (checkpoint,) = Path("whole").rglob("checkpoint-5")
    run(f"{job} --output resumed --resume_from_checkpoint {checkpoint}")
    whole, resumed = (load_file(f"{name}/adapter_model.safetensors") for name in ("whole", "resumed"))
    assert all(each.equal(resumed[name]) for name, each in whole.items())
