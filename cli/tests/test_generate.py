"""`generate` on a file of prompts."""

import json

import pytest
from transformers import LlamaForCausalLM

PROMPTS = ["hi", "a much longer prompt", "2 + 2?"]


@pytest.mark.parametrize("name", ["prompts.txt", "prompts.jsonl"])
def test_prompts_share_each_pass_and_get_their_own_answers(cli, model, tmp_path, monkeypatch, name):
    flags = ["generate", "--model", model, "--max_new_tokens", 5]
    alone = [cli(*flags, "--prompt", prompt)[1].removesuffix("\n") for prompt in PROMPTS]
    lines = [json.dumps({"prompt": prompt}) if name.endswith("jsonl") else prompt for prompt in PROMPTS]
    (tmp_path / name).write_bytes("\ufeff".encode() + "\r\n\r\n".join(lines).encode())
    batches, generate = [], LlamaForCausalLM.generate
    monkeypatch.setattr(
        LlamaForCausalLM, "generate", lambda self, **kw: batches.append(len(kw["input_ids"])) or generate(self, **kw)
    )
    out = cli(*flags, "--prompts", name, "--batch_size", 2)[1]
    assert [json.loads(line) for line in out.rstrip("\n").split("\n")] == [
        {"prompt": prompt, "answer": answer} for prompt, answer in zip(PROMPTS, alone, strict=True)
    ]
    assert batches == [2, 1]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("absent.txt", None, "Check the path"),
        ("empty.txt", b" \n", "holds no prompt"),
        ("mixed.txt", b"caf\xc3\xa9\ncaf\xe9", "line 2 is not utf-8"),
        ("rows.jsonl", b'{"prompt": "hi"}\n{"text": "hi"}', "Line 2 of rows.jsonl"),
        ("rows.json", b'["hi"]', "neither plain text nor .jsonl"),
    ],
)
def test_a_bad_file_of_prompts_is_refused(cli, model, tmp_path, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    status, _, err = cli("generate", "--model", model, "--prompts", name)
    assert status == 2
    assert message in err
