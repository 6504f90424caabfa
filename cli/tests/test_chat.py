"""`chat`, with piped lines and on a terminal."""

import io
import os
import signal
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from trainboost_cli.run.answers import stream_text
from trainboost_kit.models.engine import Answer
from trainboost_kit.models.training_record import TrainingRecord
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer


@pytest.fixture
def chat(cli, model, monkeypatch):
    """Also gives the text of each prompt that the model got."""
    prompts, begin = [], Answer.__init__
    monkeypatch.setattr(Answer, "__init__", lambda self, *args: prompts.append(args[1]) or begin(self, *args))

    def run(lines, *flags, model=model):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines), "utf-8"))
        return *cli("chat", "--model", model, "--max_new_tokens", 6, *flags), [*map(tiny_tokenizer().decode, prompts)]

    return run


def test_each_answer_is_stocks_to_the_whole_conversation(chat, model):
    stock, tokenizer, expected = AutoModelForCausalLM.from_pretrained(model), tiny_tokenizer(), ""
    for lines in (["hi", "and then?"], ["afresh"]):
        messages = [{"role": "system", "content": "be brief"}]
        for line in lines:
            messages.append({"role": "user", "content": line})
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            tokens = stock.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
            messages.append({"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)})
            expected += messages[-1]["content"] + "\n"
    status, out, err, _ = chat(b"\xef\xbb\xbfhi\r\n\nand then?\n/clear\nafresh\n/exit\nunread", "--system", "be brief")
    assert (status, out) == (0, expected)
    assert "cut at --max_new_tokens 6" in err


def test_ctrl_c_stops_an_answer_and_keeps_the_conversation(chat, monkeypatch):
    add = Answer.add

    def interrupt(self, token):
        if len(self.tokens) == 2 and len(self.prompt) < 10:
            signal.raise_signal(signal.SIGINT)
        return add(self, token)

    monkeypatch.setattr(Answer, "add", interrupt)
    status, out, _, prompts = chat(b"hi\nmore\n")
    assert (status, prompts[1]) == (0, f"u:hi<end>a:{out[:2]}<end>u:more<end>a:")
    assert out[2] == "\n"


def test_a_conversation_ends_at_the_context_and_can_start_afresh(chat):
    for part in (tiny_tokenizer(), tiny_model(max_position_embeddings=10)):
        part.save_pretrained("short")
    status, out, err, prompts = chat(b"hi\nmore\n/clear\nyo\n", model="short")
    assert (status, prompts) == (2, ["u:hi<end>a:", "u:yo<end>a:"])
    assert "context holds 10. Type /clear" in err
    assert len(out) <= 2 * len("abc\n")


@pytest.mark.parametrize("form", ["lines", "plain"])
def test_a_model_without_a_template_gets_the_form_of_its_training(chat, tmp_path, form):
    (tokenizer := tiny_tokenizer()).chat_template = None
    for part in (tokenizer, tiny_model()):
        part.save_pretrained("bare")
    TrainingRecord(prompt_form=form).write(tmp_path / "bare")
    _, out, _, prompts = chat(b"hi\nmore\n", model="bare")
    assert prompts == (["hi", "more"] if form == "plain" else ["hi\n", f"hi\n{out.splitlines()[0]}\nmore\n"])


def test_a_character_of_several_tokens_is_streamed_whole():
    bytewise = Tokenizer(models.BPE({each: at for at, each in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise)
    assert [*filter(None, stream_text(tokenizer, tokenizer.encode("é 日🙂🙂")[:-1], []))] == [*"é 日🙂\ufffd"]


@pytest.mark.parametrize(("flag", "value"), [("--top_p", 1.5), ("--temperature", "nan"), ("--max_new_tokens", 0)])
def test_a_flag_out_of_range_is_refused(cli, model, flag, value):
    status, _, err = cli("chat", "--model", model, flag, value)
    assert status == 2
    assert f"{flag} must be at least" in err


@pytest.mark.slow
def test_on_a_terminal_escape_codes_are_shown_and_ctrl_d_ends(model):
    pty = pytest.importorskip("pty")
    script = (
        "import sys; from trainboost_cli.run import answers; from trainboost_cli.main import main\n"
        "answers.decode = lambda *args: '\\x1b[2Jgone'\n"
        "sys.exit(main(sys.argv[1:]))"
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", script, "chat", "--model", str(model), "--max_new_tokens", "2"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)

        def until_prompt():
            text = b""
            while not text.endswith(b"> "):
                text += os.read(ours, 4096)
            return text

        until_prompt()
        os.write(ours, b"hi\n")
        assert b"\\x1b[2Jgone" in until_prompt()
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    os.close(ours)
