import json
import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from trainboost import AccelerationFramework
from trainboost_cli.evaluation import scoring, store
from trainboost_kit.models.saved import SavedModel
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer
from trainboost_kit.testing.vision import save_with_processor

SUMS = [{"question": f"{n} + {n}?", "answer": str(2 * n), "model": f"m{n}"} for n in (1, 22, 333, 4, 55555, 6)]
TOKENIZER = tiny_tokenizer()


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.fixture
def evaluate(cli, model):
    """Gives the scores, the answers and what it printed."""

    def run(rows, *flags, models=(model,), output="out"):
        data = write("rows.jsonl", rows) if isinstance(rows, list) else rows
        status, out, error = cli("evaluate", "--model", *models, "--data", data, "--output", output, *flags)
        assert status == 0, error
        lines = Path(output, "answers.jsonl").read_text().splitlines()
        return json.loads(Path(output, "scores.json").read_text()), [*map(json.loads, lines)], out

    return run


@pytest.fixture
def loads(monkeypatch):
    names, stock = [], SavedModel.load
    monkeypatch.setattr(SavedModel, "load", lambda saved, *a, **k: names.append(saved.name) or stock(saved, *a, **k))
    return names


def save_adapter(base, folder, seed=0, **options):
    torch.manual_seed(seed)
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, each in adapted.named_parameters():
        each.data.add_(torch.randn_like(each) * ("modules_to_save" in name))
    adapted.save_pretrained(folder)
    return folder


def stock(base, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(base)
    return PeftModel.from_pretrained(model, adapter).eval() if adapter else model


@torch.no_grad()
def stock_loss(model, prompt, answer):
    """The sum over the answer's tokens."""
    ids, start = TOKENIZER(prompt + answer, return_tensors="pt").input_ids, len(TOKENIZER(prompt).input_ids)
    labels = ids.clone()
    labels[:, :start] = -100
    return model(input_ids=ids, labels=labels).loss.item() * (ids.shape[1] - start)


def stock_answer(model, prompt, length):
    ids = TOKENIZER(prompt, return_tensors="pt").input_ids
    found = model.generate(input_ids=ids, max_new_tokens=length, do_sample=False, eos_token_id=1)
    return TOKENIZER.decode(found[0, ids.shape[1] :], skip_special_tokens=True)


def asked(row):
    return f"u:{row['question']}<end>a:"


def mean_loss(model):
    total = sum(stock_loss(model, asked(row), f"{row['answer']}<end>") for row in SUMS)
    return total / sum(len(row["answer"]) + 1 for row in SUMS)


def test_an_adapter_and_its_base_score_as_in_stock(evaluate, model, loads):
    adapter = save_adapter(model, "adapter")
    scores, lines, out = evaluate(SUMS, "--max_new_tokens", 5, models=[adapter])
    assert list(scores) == [str(model), adapter]
    assert len(loads) == 1
    assert "so it scores loss and number" in out
    assert "training data is unknown" in out
    for name, expected in zip(scores, (stock(model), stock(model, adapter)), strict=True):
        assert scores[name]["loss"] == pytest.approx(mean_loss(expected), rel=1e-4)
        own = [each for each in lines if each["model"] == name]
        assert [each["answer"] for each in own] == [stock_answer(expected, asked(row), 5) for row in SUMS]
        assert [(e["row"], e["reference"], e["data_model"]) for e in own] == [
            (at, row["answer"], row["model"]) for at, row in enumerate(SUMS)
        ]
        assert f"{name}: {sum(each['is_cut'] for each in own)} of 6 answers hit the length limit" in out


def test_adapters_share_a_load_unless_they_change_the_base(evaluate, model, loads):
    adapters = [save_adapter(model, "a"), save_adapter(model, "whole", 1, modules_to_save=["model.norm"])]
    adapters += [save_adapter(model, "b", 2, r=2)]
    scores, *_ = evaluate(SUMS, "--metric", "loss", models=[*adapters, model])
    assert loads == [str(model), "whole"]
    for name in (*adapters, None):
        assert scores[name or str(model)]["loss"] == pytest.approx(mean_loss(stock(model, name)), rel=1e-4)


def test_adapters_that_share_a_load_run_fused(evaluate, model, monkeypatch):
    plugins = AccelerationFramework.from_defaults(stock(model).config, with_loaders=False)
    monkeypatch.setattr("trainboost_cli.evaluation.models.default_plugins", lambda saved: plugins)
    evaluate(SUMS, "--metric", "loss", models=[save_adapter(model, "a"), save_adapter(model, "b", 2)])
    assert plugins.report()["FusedOpsPlugin"].patches["lora"].calls


def test_choice_takes_the_likeliest_option_however_the_answer_is_written(evaluate, model):
    options, expected, right = ["x", "y", "u", "Zz"], stock(model), [0, 1, 2, 3, 0, 3]
    sums = [[stock_loss(expected, asked(row), each) for each in options] for row in SUMS]
    listed = [{"question": row["question"], "choices": options, "answer": right[at]} for at, row in enumerate(SUMS)]
    table = "".join(f"{row['question']},{','.join(options)},{'ABCD'[row['answer']]}\n" for row in listed)
    Path("rows.csv").write_text(f"question,A,B,C,D,label\n{table}")
    for output, rows in enumerate((listed, "rows.csv")):
        scores, lines, _ = evaluate(rows, output=str(output))
        assert [each["answer"] for each in lines] == [options[each.index(min(each))] for each in sums]
        assert [each["reference"] for each in lines] == [options[at] for at in right]
        assert scores[str(model)] == {"choice": sum(e["answer"] == e["reference"] for e in lines) / 6}


def test_pairs_are_ranked_by_their_likelihood(evaluate, model):
    rows, m = [{"prompt": row["question"], "chosen": row["answer"], "rejected": "no"} for row in SUMS], stock(model)
    scores, lines, _ = evaluate(rows)
    margins = [stock_loss(m, r["prompt"], "no<end>") - stock_loss(m, r["prompt"], f"{r['chosen']}<end>") for r in rows]
    assert [each["margin"] for each in lines] == pytest.approx(margins, abs=1e-3)
    assert scores[str(model)]["preference"] == sum(each > 0 for each in margins) / 6


def test_a_pair_needs_no_prompt(evaluate, model):
    _, lines, _ = evaluate([{"chosen": "a sky", "rejected": "a sea"}, {"chosen": "yes", "rejected": "no"}])
    texts = [(("a s", "ea<end>"), ("a s", "ky<end>")), (("n", "o<end>"), ("y", "es<end>"))]
    margins = [stock_loss(stock(model), *rejected) - stock_loss(stock(model), *chosen) for rejected, chosen in texts]
    assert [each["margin"] for each in lines] == pytest.approx(margins, abs=1e-3)


def test_a_reward_gets_the_answer_and_the_other_columns(evaluate):
    Path("rewards.py").write_text(
        "async def size(completions, model, **more):\n"
        "    return [None if m == 'm1' else len(m) + len(c[0]['content']) for c, m in zip(completions, model)]\n"
    )
    scores, lines, out = evaluate(SUMS, "--metric", "rewards.py:size", "--max_new_tokens", 3)
    expected = [None, *(len(each["data_model"]) + len(each["answer"]) for each in lines[1:])]
    assert [each["rewards.py:size"] for each in lines] == expected
    assert "1 of 6 rows have no rewards.py:size" in out
    assert [*scores.values()] == [{"rewards.py:size": pytest.approx(sum(expected[1:]) / 5)}]


def test_worked_examples_come_first_and_are_not_scored(evaluate, model):
    flags = "--shots", 2, "--system", "Add.", "--metric", "exact", "--max_new_tokens", 4, "--limit", 3
    _, lines, out = evaluate(SUMS, *flags)
    opening = "s:Add.<end>u:1 + 1?<end>a:2<end>u:22 + 22?<end>a:44<end>"
    expected = [stock_answer(stock(model), opening + asked(row), 4) for row in SUMS[2:5]]
    assert [(each["row"], each["answer"]) for each in lines] == [*zip((2, 3, 4), expected, strict=True)]
    assert "aren't scored: 2" in out


@pytest.mark.parametrize(("shots", "written"), [(0, " 8\nQ: 5 + 5?\nA: 10"), (1, " 8\n\nAnd 5 + 5? 10")])
def test_an_answer_stops_where_a_new_example_begins(evaluate, monkeypatch, shots, written):
    class Scripted:
        def generate(self, prompts, limit, size, stop):
            for index, prompt in enumerate(prompts):
                assert TOKENIZER.decode(prompt) == "Q: 1 + 1?\nA: 2\n\n" * shots + "Q: 4 + 4?\nA:"
                ids = TOKENIZER(written).input_ids
                end = next(end for end in range(1, len(ids)) if stop(index, ids[:end]))
                yield index, ids[:end], False

    monkeypatch.setattr(scoring, "engine_of", lambda model: Scripted())
    rows = [{"prompt": f"Q: {n} + {n}?\nA:", "completion": f" {2 * n}"} for n in (1, 4)][1 - shots :]
    _, (line,), _ = evaluate(rows, "--shots", shots, "--metric", "exact", "number")
    assert (line["answer"], line["exact"], line["number"]) == (" 8", 1, 1)


def test_an_interrupted_evaluation_goes_on_and_is_never_mixed(cli, evaluate, model, monkeypatch, loads):
    flags, added, add = ("--metric", "loss", "exact", "--max_new_tokens", 3), [], store.Store.add
    whole = evaluate(SUMS, *flags, output="whole")

    def interrupting(*args):
        added.append(args[1:4])
        if len(added) == 9:
            raise KeyboardInterrupt
        add(*args)

    monkeypatch.setattr(store.Store, "add", interrupting)
    command = ("evaluate", "--model", model, "--data", "rows.jsonl", "--output", "out", *flags)
    status, _, error = cli(*command)
    assert status == 130
    assert "same command again" in error
    assert not Path("out/scores.json").exists()
    assert "differs from this one in --system" in cli(*command, "--system", "Add.")[2]
    write("rows.jsonl", SUMS[::-1])
    assert "differs from this one in the rows" in cli(*command)[2]
    assert evaluate(SUMS, *flags, "--batch_size", 2, "--overwrite")[:2] == whole[:2]
    assert len(added) == 13
    assert evaluate(SUMS, *flags)[:2] == whole[:2]
    assert len(loads) == 3
    assert len(evaluate(SUMS, *flags, "--limit", 2, "--overwrite")[1]) == 2


def test_the_files_are_strict_json_and_a_killed_write_is_cleared(evaluate):
    rows = [SUMS[0] | {"row": [math.nan, math.inf], "note": "a\u2028b\x85c"}]
    evaluate(rows, "--metric", "loss")
    Path("out/.answers.jsonl.abcd1234.partial").mkdir()
    _, (line,), _ = evaluate(rows, "--metric", "loss")
    assert (line["row"], line["data_row"], line["note"]) == (0, [None, None], rows[0]["note"])
    assert not [*Path("out").glob("*.partial")]


def test_worked_examples_come_from_the_training_split(evaluate):
    Path("set").mkdir()
    write("set/train.jsonl", SUMS[:2])
    write("set/test.jsonl", SUMS[2:4])
    _, lines, _ = evaluate("set", "--shots", 1, "--shots_data", "set", "--metric", "loss")
    assert [each["question"] for each in lines] == [row["question"] for row in SUMS[2:4]]


def test_a_retrained_model_is_not_taken_for_the_old_one(cli, evaluate, model):
    evaluate(SUMS[:1], "--metric", "loss", models=[save_adapter(model, "adapter")])
    save_adapter(model, "adapter", seed=1)
    error = cli("evaluate", "--model", "adapter", "--data", "rows.jsonl", "--metric", "loss", "--output", "out")[2]
    assert "differs from this one in the models" in error


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (SUMS, ["--metric", "exatc"], "'exact'"),
        (SUMS, ["--metric", "choice"], "--choices_column"),
        (SUMS, ["--metric", "missing.py:f"], "which --metric names"),
        (SUMS, ["--metric", "math.sqrt"], "can't be called"),
        (SUMS, ["--shots", 7], "Lower --shots"),
        (SUMS, ["--shots", 6], "no row to score"),
        (SUMS, ["--output", ".", "--overwrite"], "holds other files"),
        ([{"text": "words"}], ["--metric", "exact"], "needs a prompt and an answer"),
        ([SUMS[0] | {"label": "easy"}], [], "--prompt_column and --completion_column"),
        (SUMS, ["--as_is"], "holds no adapter"),
        ([{"size": 1}], [], "no known shape"),
        ([{"question": "?", "choices": ["1", "2", "3"], "answer": 1}], [], "--answer_format text or index"),
        ([{"question": "?", "choices": ["a", "b"], "answer": "C"}], [], "line 1 has 'C'"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(cli, model, loads, rows, flags, message):
    status, _, error = cli("evaluate", "--model", model, "--data", write("rows.jsonl", rows), *flags)
    assert status == 2
    assert message in error
    assert "Traceback" not in error
    assert not loads
    assert [each.name for each in Path().iterdir()] == ["rows.jsonl"]


def test_the_page_shows_text_as_text_with_differences_first(evaluate, model, monkeypatch):
    def answer(scorer, loaded, rows):
        for row in rows:
            is_odd = row.at == 230 and isinstance(loaded, PeftModel)
            yield row, {"answer": "<b>" * 9000 if is_odd else "4", "exact": 0}

    monkeypatch.setattr(scoring.Scorer, "_answer", answer)
    rows = [{"question": f"<script>{n}</script>", "answer": "</pre>"} for n in range(250)]
    evaluate(rows, "--metric", "exact", models=[save_adapter(model, "<i>adapter")])
    page = Path("out/report.html").read_text()
    assert not any(each in page for each in ("<script", "<b>", "<i>"))
    assert "&lt;script&gt;230" in page
    assert page.split("<h3>")[1].startswith("Row 230")
    assert page.count("<h3>") == 200
    assert page.count("&lt;b") < 700


def test_training_data_can_be_named(evaluate):
    seen = [{"messages": [{"role": "user", "content": " 22  + 22?"}, {"role": "assistant", "content": "No."}]}]
    _, lines, out = evaluate(SUMS, "--metric", "loss", "--train_data", write("train.jsonl", seen))
    assert [each["row"] for each in lines if each["is_in_training_data"]] == [1]
    assert "1 of 6 rows are also in" in out


@pytest.fixture
def tune(cli, model):
    """Trains into `run`. Gives a function from a held-out figure's name to its values before and after."""

    def run(data, *flags, command="train", base=model):
        flags += () if "--eval_fraction" in flags else ("--eval_data", data)
        common = "--max_steps", 2, "--learning_rate", 0.01, "--per_device_eval_batch_size", 16, "--output", "run"
        status, out, error = cli(command, "--model", base, "--data", data, *common, *flags)
        assert status == 0, error
        lines = [each.strip().rpartition(": ") for each in out.splitlines()]
        return lambda name: [float(value.rstrip("%")) for start, _, value in lines if start == f"held-out {name}"]

    return run


def chat(*texts, **second):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": [turns[0], turns[1] | second, *turns[2:]]}


TURNS = ("hi", "yes", "1 + 1?", "2"), ("a longer one", "is fine", "and?", "done now"), ("x", "y", "z", "w")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "shared", "training"),
    [
        (SUMS, [], []),
        (SUMS, [], ["--add_tokens", "+ 1"]),
        ([chat(*each) for each in TURNS], [], []),
        ([chat(*each) for each in TURNS], ["--max_length", 12], []),
        ([chat(*each, weight=0) for each in TURNS], [], []),
        ([{"input_ids": [5, 6, 7, 8, 9, n], "labels": [-100, -100, 7, -100, 9, n]} for n in (10, 11, 12)], [], []),
        ([{"text": row["question"]} for row in SUMS], [], []),
        ([{"prompt": row["question"], "completion": row["answer"]} for row in SUMS], [], []),
        ("A document that takes several windows.\n" * 3, ["--documents", "--max_length", 32], []),
    ],
    ids=["questions", "new tokens", "chats", "cut", "weights", "tokens", "text", "plain", "document"],
)
def test_the_loss_is_the_held_out_loss_of_training(tune, evaluate, model, rows, shared, training):
    data = write("rows.jsonl", rows) if isinstance(rows, list) else Path("rows.txt").write_text(rows) and "rows.txt"
    before, after = tune(data, "--use_peft", *shared, *training)("loss")
    scores, *_ = evaluate(data, "--metric", "loss", *shared, models=["run"])
    before = mean_loss(stock(model)) if training else before  # the base keeps its own vocabulary
    assert [each["loss"] for each in scores.values()] == pytest.approx([before, after], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("has_template", [True, False])
def test_training_reports_the_same_and_records_its_rows_without_their_text(tune, evaluate, model, has_template):
    shutil.copytree(model, "base", ignore=None if has_template else shutil.ignore_patterns("*.jinja"))
    Path("r.py").write_text("def size(completion_ids, model, **more): return [sum(completion_ids[0]) + len(model[0])]")
    Path("rows.json").write_text(json.dumps(SUMS))  # on one line
    metrics = ("--metric", "r.py:size", "exact")
    held_out = tune("rows.json", "--use_peft", "--eval_fraction", 0.34, *metrics, base="base")
    _, lines, printed = evaluate("rows.json", *metrics, models=["run"])
    assert "run: 4 of 6 rows are also in its training data" in printed
    assert b"333" not in Path("run/_trained_rows.npy").read_bytes()
    held = {each["row"] for each in lines if each.get("is_in_training_data") is False}
    means = [sum(each["r.py:size"] for each in lines[at::2] if each["row"] in held) / 2 for at in (0, 1)]
    assert held_out("r.py:size") == pytest.approx(means, abs=1e-3)


@pytest.mark.slow
def test_a_quantised_base_is_scored_as_training_began(tune, evaluate, model, loads):
    held_out = tune(data := write("rows.jsonl", SUMS), "--use_peft", "--load_in_4bit")
    scores, _, printed = evaluate(data, "--metric", "loss", "--dtype", "float32", models=["run"])
    assert [each["loss"] for each in scores.values()] == pytest.approx(held_out("loss"), abs=1e-3)
    assert "The base is quantised" in printed
    assert len(loads) == 1
    scores, *_ = evaluate(data, "--metric", "loss", models=[model, "run"], output="dense")
    assert scores[str(model)]["loss"] == pytest.approx(mean_loss(stock(model)), rel=1e-4)


@pytest.mark.slow
def test_a_classifier_scores_as_in_training(tune, evaluate):
    data = write("rows.jsonl", [{"text": "x" * n + str(n), "label": "abc"[n % 3]} for n in range(12)])
    held_out = tune(data, "--use_peft", "--metric", "f1", command="classify")
    scores, lines, printed = evaluate(data, "--metric", "accuracy", "f1", "loss", "--batch_size", 5, models=["run"])
    assert list(scores) == ["run"]
    assert "no trained head" in printed
    assert [each["reference"] for each in lines] == [*"abc" * 4]
    for name, scale in {"accuracy": 1, "loss": 1, "f1": 100}.items():
        assert scores["run"][name] == pytest.approx(held_out(name)[-1] / scale, abs=1e-3)


@pytest.mark.slow
def test_a_reward_model_ranks_pairs_and_scores_answers(tune, evaluate):
    data = write("pairs.jsonl", [{"question": r["question"], "chosen": r["answer"], "rejected": "no"} for r in SUMS])
    held_out = tune(data, command="reward")
    scores, lines, _ = evaluate(data, models=["run"])
    assert scores["run"]["preference"] == pytest.approx(held_out("accuracy")[-1], abs=1e-3)
    loss = sum(math.log1p(math.exp(-each["margin"])) for each in lines) / 6
    assert loss == pytest.approx(held_out("loss")[-1], abs=1e-3)
    _, lines, _ = evaluate(SUMS, "--reward_model", "run", "--max_new_tokens", 3, output="rewards")
    judge, tokenizer = AutoModelForSequenceClassification.from_pretrained("run"), AutoTokenizer.from_pretrained("run")
    for each in lines:
        inputs = tokenizer(f"{asked(each)}{each['answer']}<end>", return_tensors="pt")
        assert each["reward"] == pytest.approx(judge(**inputs).logits.item(), abs=1e-3)


@pytest.mark.slow
def test_only_the_answers_count_on_request(tune, evaluate):
    Path("marked.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
        "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    data = write("rows.jsonl", [chat(*each) for each in TURNS])
    held_out = tune(data, "--assistant_only_loss", "--chat_template_path", "marked.jinja")
    scores, lines, _ = evaluate(data, "--metric", "loss", "--assistant_only_loss", models=["run"])
    assert scores["run"]["loss"] == pytest.approx(held_out("loss")[-1], abs=1e-3)
    assert [each["tokens"] for each in lines] == [len(each[1] + each[3]) + 2 for each in TURNS]


@pytest.mark.slow
def test_rows_with_pictures_score_as_in_training(cli, tune, evaluate):
    save_with_processor(Path("vision"))
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(f"{colour}.png")
    data = write("rows.jsonl", [{"image": f"{c}.png", "question": "Colour?", "answer": c} for c in ("red", "blue")])
    held_out = tune(data, "--use_peft", "--lora_target_modules", "q_proj", base="vision")
    scores, lines, _ = evaluate(data, "--max_new_tokens", 4, models=["run"])
    assert [each["loss"] for each in scores.values()] == pytest.approx(held_out("loss"), abs=1e-3)
    flags = "--image", "blue.png", "--prompt", "Colour?", "--max_new_tokens", 4
    assert cli("generate", "--model", "run", *flags)[1] == lines[-1]["answer"] + "\n"


@pytest.mark.slow
def test_an_online_method_is_scored_against_the_answers_column(tune, evaluate):
    Path("r.py").write_text("def size(completion_ids, **more): return [sum(each) for each in completion_ids]")
    data = write("rows.jsonl", [{"prompt": row["question"], "answer": row["answer"]} for row in SUMS])
    metrics, flags = ("--metric", "r.py:size", "number"), ("--num_generations", 2, "--max_completion_length", 4)
    held_out = tune(data, "--use_peft", "--reward_funcs", "r.py:size", *flags, *metrics, command="grpo")
    scores, *_ = evaluate(data, *metrics, "--max_new_tokens", 4, models=["run"])
    assert [each["r.py:size"] for each in scores.values()] == pytest.approx(held_out("r.py:size"), abs=1e-3)
    assert len(held_out("number")) == 2


def test_an_answer_that_is_labelled_bad_is_no_reference(evaluate, model):
    rows = [{"prompt": row["question"], "completion": row["answer"], "label": at == 1} for at, row in enumerate(SUMS)]
    scores, lines, _ = evaluate(rows, "--metric", "loss")
    assert [each["reference"] for each in lines] == [None, "44", None, None, None, None]
    assert scores[str(model)]["loss"] == pytest.approx(stock_loss(stock(model), "22 + 22?", "44<end>") / 3, rel=1e-4)


def test_a_prompt_beyond_the_models_positions_is_refused_before_it_loads(cli, loads):
    tiny_model("gpt2", max_position_embeddings=32).save_pretrained("short")
    TOKENIZER.save_pretrained("short")
    error = cli("evaluate", "--model", "short", "--data", write("rows.jsonl", SUMS), "--shots", 2)[2]
    assert "Lower --shots" in error
    assert not loads


@pytest.mark.slow
def test_a_killed_evaluation_goes_on(evaluate, model):
    Path("r.py").write_text(
        "import os, time\n"
        "def size(completion_ids, answer, **more):\n"
        "    open('calls', 'a').write('.')\n"
        "    if 'KILL' in os.environ and os.path.getsize('calls') == 5:\n"
        "        os.kill(os.getpid(), 9)\n"
        "    time.sleep(1.1 * ('KILL' in os.environ))\n"
        "    return [sum(completion_ids[0])]\n"
    )
    flags = "--metric", "r.py:size", "--max_new_tokens", "3"
    command = "evaluate", "--model", model, "--data", write("rows.jsonl", SUMS), "--output", "out", *flags
    done = subprocess.run(["env", "KILL=1", sys.executable, "-m", "trainboost_cli", *command])
    assert done.returncode == -signal.SIGKILL
    resumed = evaluate(SUMS, *flags)
    assert len(Path("calls").read_text()) == 5 + 1 + 3  # the trial call, and the rows that were left
    assert resumed[:2] == evaluate(SUMS, *flags, output="whole")[:2]
