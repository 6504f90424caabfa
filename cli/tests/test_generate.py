"""`generate` on a file of prompts."""

import io
import json
import math

import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from trainboost import AccelerationFramework
from trainboost_kit.kernels.cpu_graph import CpuGraph
from trainboost_kit.kernels.upcast import stored
from trainboost_kit.models import engine
from trainboost_kit.models.engine import Answer
from trainboost_kit.models.saved import SavedModel
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer

PROMPTS = ["hi", "a much longer prompt", "2 + 2?"]
HI = {"role": "user", "content": "hi"}


@pytest.mark.parametrize("name", ["prompts.txt", "prompts.jsonl"])
def test_prompts_share_each_pass_and_get_their_own_answers(cli, model, tmp_path, monkeypatch, name):
    flags = ["generate", "--model", model, "--max_new_tokens", 5]
    alone = [cli(*flags, "--prompt", prompt)[1].removesuffix("\n") for prompt in PROMPTS]
    lines = [json.dumps({"prompt": prompt}) if name.endswith("jsonl") else prompt for prompt in PROMPTS]
    (tmp_path / name).write_bytes("\ufeff".encode() + "\r\n\r\n".join(lines).encode())
    turns, add = [], Answer.add
    monkeypatch.setattr(Answer, "add", lambda self, token: turns.append(self.index) or add(self, token))
    out = cli(*flags, "--prompts", name, "--batch_size", 2)[1]
    assert [json.loads(line) for line in out.rstrip("\n").split("\n")] == [
        {"prompt": prompt, "answer": answer} for prompt, answer in zip(PROMPTS, alone, strict=True)
    ]
    assert turns[:4] == [0, 1, 0, 1]


def test_a_held_out_file_is_answered_as_its_prompts_are(cli, model, tmp_path):
    flags = ["generate", "--model", model, "--max_new_tokens", 5]
    question, other = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "no"}
    rows = [{"messages": [question, other]}, {"messages": [question, other, question, other]}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "rows.csv").write_text("question,answer\nhi,no\n")
    first, longer, table = (
        json.loads(line)
        for name in ("rows.jsonl", "rows.csv")
        for line in cli(*flags, "--prompts", name)[1].split("\n")[:-1]
    )
    alone = {"prompt": "hi", "answer": cli(*flags, "--prompt", "hi")[1].removesuffix("\n")}
    assert (first, table) == (alone | rows[0], alone | {"question": "hi", "data_answer": "no"})
    raw = cli(*flags, "--raw", "--prompt", "u:hi<end>a:no<end>u:hi<end>a:")[1].removesuffix("\n")
    assert longer == {"prompt": [question, other, question], "answer": raw, **rows[1]}


@pytest.mark.parametrize(
    ("row", "flags", "kept"),
    [
        ({"prompt": "hi", "completion": "a", "Row ID": 7}, [], {"completion": "a", "Row ID": 7}),
        (
            {"q": "hi", "prompt": "x", "n": math.nan},
            ["--prompt_column", "q"],
            {"q": "hi", "data_prompt": "x", "n": None},
        ),
        ({"prompt": "hi", "text_pair": 3}, [], {"text_pair": 3}),
        ({"prompt": "hi", "answer": 1, "data_answer": 2}, [], {"data_data_answer": 1, "data_answer": 2}),
        (
            {"chosen": [HI, {**HI, "role": "assistant"}], "rejected": [HI, {"role": "assistant", "content": "no"}]},
            [],
            None,
        ),
    ],
)
def test_a_files_other_columns_are_kept(cli, model, tmp_path, row, flags, kept):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    line = json.loads(cli("generate", "--model", model, "--prompts", "rows.jsonl", "--max_new_tokens", 1, *flags)[1])
    assert line == {"prompt": "hi", "answer": line["answer"], **(kept or row)}


def test_answers_that_finish_out_of_order_are_printed_in_order(cli, model, tmp_path, monkeypatch):
    flags, add = ["generate", "--model", model, "--prompts", "prompts.txt", "--max_new_tokens", 5], Answer.add
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    whole = cli(*flags)[1].split("\n")
    end = tiny_tokenizer().eos_token_id
    monkeypatch.setattr(Answer, "add", lambda self, token: add(self, end if self.index == 1 else token))
    assert cli(*flags)[1].split("\n") == [whole[0], json.dumps({"prompt": PROMPTS[1], "answer": ""}), *whole[2:]]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ([], {"do_sample": False}),
        (["--temperature", 3], {"temperature": 3.0, "top_k": 0, "top_p": 1.0}),
        (["--top_p", 0.9], {"temperature": 1.0, "top_k": 0, "top_p": 0.9}),
        (["--use_model_defaults"], {}),
        (["--use_model_defaults", "--top_k", 20], {"top_k": 20}),
    ],
    ids=str,
)
def test_sampling_follows_the_flags_and_on_request_the_model(cli, flags, settings):
    tokenizer, stock = tiny_tokenizer(), tiny_model().eval()
    stock.generation_config.update(do_sample=True, temperature=2.0, top_k=3, top_p=0.95)
    for part in (tokenizer, stock):
        part.save_pretrained("own")
    out = cli("generate", "--model", "own", "--raw", "--prompt", "hi", "--max_new_tokens", 12, *flags)[1]
    ids = tokenizer("hi", return_tensors="pt")["input_ids"]
    torch.manual_seed(0)
    expected = stock.generate(ids, max_new_tokens=12, **settings)[0, ids.shape[1] :]
    assert out == tokenizer.decode(expected, skip_special_tokens=True) + "\n"


def test_a_prompt_gets_one_start_token_and_keeps_within_a_table_of_positions(cli, monkeypatch):
    tokenizer, seen, add = tiny_tokenizer(), [], Answer.add
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<unk> $A", None, [("<unk>", 2)])
    config = GPT2Config(
        vocab_size=len(tokenizer), n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=2, eos_token_id=1
    )
    for part in (tokenizer, GPT2LMHeadModel(config)):
        part.save_pretrained("gpt2")
    monkeypatch.setattr(Answer, "add", lambda self, token: seen.append(self) or add(self, token))
    assert cli("generate", "--model", "gpt2", "--raw", "--prompt", "<unk>hi")[0] == 0
    assert (seen[0].prompt, seen[0].limit) == (tokenizer("hi")["input_ids"], 5)
    assert "the model has 8" in cli("generate", "--model", "gpt2", "--prompt", "a longer prompt")[2]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"question": "a" * 40}, [], "prompt 2 of rows.jsonl takes 46 positions, and the model has 32"),
        ({"question": "a", "system": "b"}, [], "refuses prompt 2 of rows.jsonl: No system"),
        ({"question": "a", "chat_template_kwargs": [1]}, [], "Row 2 of rows.jsonl has no JSON object"),
        ({"question": "a"}, ["--system", "\udcff"], "--system is not valid"),
    ],
)
def test_a_prompt_that_cant_be_answered_is_refused_with_no_weights(cli, tmp_path, row, flags, message):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    for part in (tokenizer, GPT2Config(n_positions=32)):
        part.save_pretrained("gpt2")
    (tmp_path / "rows.jsonl").write_text(f'{{"question": "a"}}\n{json.dumps(row)}')
    assert message in cli("generate", "--model", "gpt2", "--prompts", "rows.jsonl", *flags)[2]


def test_stop_strings_a_vanishing_temperature_and_a_byte_order_mark_change_nothing(cli, model, monkeypatch):
    (stock := tiny_model()).generation_config.stop_strings = ["never"]
    for part in (tiny_tokenizer(), stock):
        part.save_pretrained("own")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfa\xff"), "utf-8"))
    flags = ["generate", "--max_new_tokens", 5, "--model"]
    assert cli(*flags, "own", "--temperature", 1e-40)[:2] == (0, cli(*flags, model, "--prompt", "a\ufffd")[1])


@pytest.mark.slow
def test_a_seed_repeats_sampled_answers(cli, model, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    flags = ["--model", model, "--prompts", "prompts.txt", "--max_new_tokens", 5, "--batch_size", 2, "--top_p", 0.9]
    first, again, other = (cli("generate", *flags, "--seed", seed)[1] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.slow
def test_a_classifier_of_pairs_gets_both_texts(cli, model, tmp_path):
    rows = [{"premise": "a", "hypothesis": word, "label": word} for word in ("yes", "no") * 4]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = ["--data", "pairs.jsonl", "--output", "run", "--max_steps", 10, "--learning_rate", 0.01]
    assert cli("classify", "--model", model, *job)[0] == 0
    out = cli("generate", "--model", "run", "--prompts", "pairs.jsonl")[1]
    assert [json.loads(line)["answer"] for line in out.splitlines()] == [row["label"] for row in rows]
    assert cli("generate", "--model", "run", "--prompt", "a", "--text_pair", "no")[1] == "no\n"
    assert "Add --text_pair" in cli("generate", "--model", "run", "--prompt", "a")[2]
    assert cli("classify", "--model", model, *job, "--text_column", "hypothesis", "--overwrite")[0] == 0
    assert "trained on one text" in cli("generate", "--model", "run", "--prompts", "pairs.jsonl")[2]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("absent.txt", None, "Check the path"),
        ("empty.txt", b" \n", "holds no prompt"),
        ("mixed.txt", b"caf\xc3\xa9\ncaf\xe9", "line 2 is not utf-8"),
        ("rows.jsonl", b'{"prompt": "hi"}\n{"prompt": "", "answer": "a"}', "rows.jsonl, line 2"),
        ("rows.csv", b"a,b\n1,2", "--prompt_column"),
    ],
)
def test_a_bad_file_of_prompts_is_refused(cli, model, tmp_path, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    status, _, err = cli("generate", "--model", model, "--prompts", name)
    assert status == 2
    assert message in err


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "family", ["llama", *[pytest.param(each, marks=pytest.mark.slow) for each in ("gemma2", "gpt2", "mixtral")]]
)
def test_16_bit_weights_keep_their_size_and_give_float32s_scores(cli, monkeypatch, family, dtype):
    tokenizer, seen, scores, replays, replay = tiny_tokenizer(), [], [], [], CpuGraph.replay
    for part in (tokenizer, tiny_model(family).to(dtype)):
        part.save_pretrained("narrow")
    stock = AutoModelForCausalLM.from_pretrained("narrow", dtype=torch.float32)
    monkeypatch.setattr(engine, "engine_of", lambda model, make=engine.engine_of: seen.append(model) or make(model))
    for module in ("trainboost_kit.models.engine", "trainboost_padding_free.patches.batching"):
        monkeypatch.setattr(f"{module}.require_finite", lambda each: scores.append(each.clone()) or each)
    monkeypatch.setattr(CpuGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    status, out, err = cli("generate", "--model", "narrow", "--raw", "--prompt", "2 + 2?", "--max_new_tokens", 6)
    assert status == 0, err
    (ours,), ids = seen, tokenizer("2 + 2?", return_tensors="pt")["input_ids"]
    expected = stock.generate(ids, max_new_tokens=6, output_scores=True, return_dict_in_generate=True)
    torch.testing.assert_close(tuple(scores), expected.scores, atol=1e-4, rtol=1e-4)
    assert out == tokenizer.decode(expected.sequences[0, ids.shape[1] :], skip_special_tokens=True) + "\n"
    layers = [each for each in ours.modules() if isinstance(each, torch.nn.Linear | torch.nn.Embedding)]
    assert {stored(each.weight).dtype for each in layers} == {dtype}
    assert {type(each) for each in ours.parameters() if stored(each).dtype != dtype} == {torch.nn.Parameter}
    assert len(replays) == 4 or family == "mixtral"


@pytest.mark.parametrize(
    ("flags", "stays_narrow"),
    [
        (["--dtype", "bfloat16"], True),
        pytest.param(["--dtype", "float32"], True, marks=pytest.mark.slow),
        pytest.param(["--use_dora"], False, marks=pytest.mark.slow),
        pytest.param(["--lora_modules_to_save", "lm_head", "embed_tokens"], True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_adapter_on_16_bit_weights_scores_as_on_float32_ones(cli, tmp_path, flags, stays_narrow):
    for part in (tiny_tokenizer(), tiny_model().bfloat16()):
        part.save_pretrained("narrow")
    (tmp_path / "rows.jsonl").write_text('{"text": "1 + 1"}\n' * 4)
    job = ["--data", "rows.jsonl", "--output", "run", "--use_peft", "--max_steps", 1, "--learning_rate", 0.05]
    status, _, err = cli("train", "--model", "narrow", *job, *flags)
    assert status == 0, err
    ours, plain = (SavedModel("run").load(keep_narrow=each, dtype="float32")[0] for each in (True, False))
    AccelerationFramework.from_defaults(ours.config).augmentation(ours)
    options = {"input_ids": torch.tensor([[3, 4, 5]]), "min_new_tokens": 5, "max_new_tokens": 5}
    assert torch.equal(ours.generate(**options), plain.generate(**options))
    with torch.no_grad():
        torch.testing.assert_close(*(each(options["input_ids"]).logits for each in (ours, plain)), atol=1e-4, rtol=1e-4)
    weight = ours.get_decoder().layers[0].self_attn.q_proj.base_layer.weight
    assert (stored(weight).dtype == torch.bfloat16) == stays_narrow


@pytest.mark.parametrize("has_packed_weights", [False, True])
def test_only_quantised_weights_default_to_bfloat16(cli, model, monkeypatch, has_packed_weights):
    dtypes, load = [], SavedModel.load
    monkeypatch.setenv("TRAINBOOST_CPU_DTYPE", "bfloat16")
    monkeypatch.setattr(SavedModel, "load", lambda *args, **kw: dtypes.append(kw["dtype"]) or load(*args, **kw))
    if has_packed_weights:
        section = {"peft": {"quantization": {"auto_gptq": {"from_quantized": False, "group_size": -1}}}}
        for part in (tiny_tokenizer(), AccelerationFramework({"plugins": section}).model_loader(str(model))):
            part.save_pretrained(model := "packed")
    status, _, err = cli("generate", "--model", model, "--prompt", "hi", "--max_new_tokens", 4)
    assert status == 0, err
    assert dtypes == ["bfloat16" if has_packed_weights else "float32"]
