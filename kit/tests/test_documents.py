"""A document's windows hold the tokens of its whole text, each as a label once."""

import random
from itertools import count, islice

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from trainboost import ConfigurationError
from trainboost_kit.data import documents
from trainboost_kit.data.documents import Windows
from trainboost_kit.data.examples import Reader
from trainboost_kit.testing.models import END, tiny_tokenizer

WORDS = ["the ", "them", "other ", "\n", "\n\n", "    ", "12345", "é", "語", "def f(x):", " "]
TEXT = "".join(random.Random(0).choices(WORDS, k=6000))


def trained(kind):
    """Like GPT-2's, or like Llama 2's, which puts a start token and a space before any text."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(["a", *TEXT.splitlines(keepends=True)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def joined(windows):
    return windows[0][:1] + [token for window in windows for token in window[1:]]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("pieces", [[TEXT], TEXT.splitlines(keepends=True)], ids=["whole", "lines"])
def test_a_long_text_keeps_the_tokens_that_it_has_whole(monkeypatch, kind, pieces):
    monkeypatch.setattr(documents, "_PART", 1000)
    tokenizer = trained(kind)
    windows = [*Windows(tokenizer, 50).cut(pieces)]
    assert joined(windows) == [*tokenizer(TEXT)["input_ids"], tokenizer.eos_token_id]
    assert [each[0] for each in windows[1:]] == [each[-1] for each in windows[:-1]]
    assert {len(each) for each in windows[:-1]} == {50}


@pytest.mark.parametrize("size", range(1, 9))
def test_every_window_has_a_label(size):
    windows = [*Windows(tiny_tokenizer(), 4).cut(["x" * size])]
    assert len(joined(windows)) == size + 1
    assert all(2 <= len(each) <= 4 for each in windows)


def test_the_end_tokens_name_in_a_text_ends_nothing():
    tokenizer = tiny_tokenizer()
    (window,) = Windows(tokenizer).cut(["a<end>b"])
    assert (len(window), window.index(END)) == (8, 7)
    assert END in tokenizer("a<end>b")["input_ids"]


def test_a_text_is_read_only_as_far_as_its_windows():
    lines = count()
    assert len([*islice(Windows(tiny_tokenizer()).cut(f"line {n}\n" for n in lines), 3)]) == 3
    assert next(lines) < 10_000


def test_a_file_in_any_encoding_or_none(tmp_path):
    reader, path = Reader(windows=Windows(tiny_tokenizer())), tmp_path / "a.md"
    path.write_bytes("one\r\n\r\ntwo\r\n".encode("utf-16"))
    assert [tiny_tokenizer().decode(each["input_ids"]) for each in reader.read_document(path)] == ["one\n\ntwo\n<end>"]
    for blank in (b"", b" \n"):
        path.write_bytes(blank)
        assert not [*reader.read_document(path)]
    for broken in (
        b"one\nt\0\0\x01\x02",
        "# Café notes\nThe résumé was naïve, said Zoë.\0\n  indented line\n\n".encode(),
    ):
        path.write_bytes(broken)
        with pytest.raises(ConfigurationError, match=r"a\.md, line 2 is not"):
            [*reader.read_document(path)]
