"""Small tokenizers of the kinds that real models have, for tests with llama.cpp."""

import json
from typing import Any, Literal

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SIZE = 512

_TEXT = [
    "What is the capital of France? The capital of France is Paris, and it's 12 + 30 = 42.",
    "Say in two sentences why the sky is blue. Hello, world! Привет, мир. 你好，世界。",  # noqa: RUF001
    "user assistant system\n\n  def function(x):\n\treturn 1234567 these other things then",
]
_SPECIAL = ["<pad>", "<s>", "</s>", "<|start|>", "<|stop|>"]
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] + '\\n' + m['content'] }}<|stop|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)


def trained_tokenizer(style: Literal["digits apart", "qwen2", "llama3", "sentencepiece", "gemma"]) -> Any:
    """With a chat template whose turns end at `<|stop|>`, and fewer than `SIZE` tokens."""
    is_pieces, has_bos = style in ("sentencepiece", "gemma"), style not in ("digits apart", "qwen2")
    backend = _pieces(has_space=style == "sentencepiece") if is_pieces else _bytes(style)
    if has_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|stop|>"}
    template = "{{ bos_token }}" * has_bos + _TEMPLATE
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def _bytes(style: str) -> Any:
    digits = r"\p{N}{1,3}" if style == "llama3" else r"\p{N}"
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    first = pre_tokenizers.Split(Regex(words + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
    is_apart = style == "digits apart"
    steps = [pre_tokenizers.Digits(True) if is_apart else first, pre_tokenizers.ByteLevel(False, use_regex=is_apart)]
    backend = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_TEXT, trainer)
    return backend


def _pieces(has_space: bool) -> Any:
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=420, special_tokens=[*_SPECIAL, "<unk>", *fallback], show_progress=False)
    learner.train_from_iterator([each.replace("\n", " ").replace("\t", " ") for each in _TEXT], trainer)
    merges = [tuple(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]
    vocabulary = learner.get_vocab() | ({} if has_space else {"▁▁": learner.get_vocab_size()})
    merges = merges if has_space else [("▁", "▁"), *merges]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.add_special_tokens([*_SPECIAL, "<unk>"])
    backend.add_tokens([] if has_space else [AddedToken("▁▁", normalized=False)])  # as Gemma's has
    backend.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * has_space, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend
