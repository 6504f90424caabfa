"""A tokenizer from a GGUF file's keys, and those keys from a tokenizer. Read back, it splits text as llama.cpp does."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.integrations.gguf import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from trainboost import UnsupportedModelError
from trainboost_peft.gguf.header import GgufFile

SAMPLE = (
    "Hello, world! It's 1234567 o'clock; I'LL pay $20.50.\n\n  def fooBar(x):\n\treturn x//2   \n"
    "Grüße, café. Привет, мир. 你好，世界。こんにちは 안녕 नमस्ते दुनिया مرحبا สวัสดี 🙂👍🏽"  # noqa: RUF001
)
"""Text that tells different tokenizers apart."""

_KEY = "tokenizer.ggml."
_SPACE = "▁"
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_MATCH_EXACTLY = {"single_word": False, "lstrip": False, "rstrip": False}
_STOPS = ("eos", "eot", "eom")
# llama.cpp also stops at these, whatever the file says.
_ENDS = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|eom_id|>", "<|end_of_text|>")

_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# By llama.cpp's name, the expressions that split text in turn.
_SPLITS = {
    **{name: (expression,) for name, expression in GGUF_PRE_TOKENIZER_SPLITS.items()},
    "default": (r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9]{3}"),
}
# GPT-2's pre-tokenizer, with each digit split off.
_DIGITS_APART = ("smollm", "refact", "starcoder", "command-r", "codeshell", "minerva-7b")
_LLAMA_3_END = 128009
# With these, a word that is a token is never merged from its parts.
_WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "tekken")
_EXPORTED_SPLITS = ("llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o", "smollm", "gpt-2")


def tokenizer_of(file: GgufFile) -> PreTrainedTokenizerFast:
    keys, stated = GGUF_TOKENIZER_MAPPING["tokenizer"], file.metadata
    given = {name: stated[f"tokenizer.{key}"] for key, name in keys.items() if f"tokenizer.{key}" in stated}
    kind, tokens, split = given.get("tokenizer_type"), given["tokens"], pre_tokenizer_name(stated)
    if kind not in ("gpt2", "llama") or (kind == "gpt2" and _splitter(split) is None):
        raise UnsupportedModelError(
            f"{file.name} has a tokenizer of the unknown kind {kind}, {split}. Name the model's safetensors checkpoint."
        )
    backend = convert_gguf_tokenizer(stated["general.architecture"], given)[0]
    if kind == "gpt2":
        backend.normalizer, backend.pre_tokenizer = None, _splitter(split)
        backend.model.ignore_merges = split in _WHOLE_WORDS
    else:
        has_space = given.get("add_prefix_space", True)
        steps = [normalizers.Replace(" ", _SPACE), *[normalizers.Prepend(_SPACE)] * has_space]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
        back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*back, *[decoders.Strip(" ", 1)] * has_space])
    backend = _with_added_tokens(backend, given)
    named = {name: tokens[stated[key]] for name, role in _SPECIAL.items() if (key := _id_key(role)) in stated}
    adds_bos = stated.get(f"{_KEY}add_bos_token", kind == "llama" or split in _WHOLE_WORDS)
    first = ["bos"] if adds_bos and "bos_token" in named else []
    last = ["eos"] if stated.get(f"{_KEY}add_eos_token") and "eos_token" in named else []
    added = [{"id": role, "ids": [stated[_id_key(role)]], "tokens": [named[f"{role}_token"]]} for role in first + last]
    backend.post_processor = processors.TemplateProcessing([*first, "$A", *last], [*first, "$A", "$B:1", *last], added)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_template(stated), **named)
    tokenizer.name_or_path = file.name
    return tokenizer


def pre_tokenizer_name(stated: Mapping[str, Any]) -> str:
    """llama.cpp's name for the pre-tokenizer. As in Ollama, a Llama 3 file that lacks one is known by a token."""
    split = stated.get(f"{_KEY}pre") or "default"
    is_llama_3 = stated[f"{_KEY}tokens"][_LLAMA_3_END : _LLAMA_3_END + 1] == ["<|eot_id|>"]
    return "llama-bpe" if split == "default" and is_llama_3 and stated["general.architecture"] == "llama" else split


def special_ids(stated: Mapping[str, Any]) -> dict[str, Any]:
    """For the model's config."""
    tokens = stated[f"{_KEY}tokens"]
    stops = [stated[_id_key(role)] for role in _STOPS if _id_key(role) in stated]
    stops = [*dict.fromkeys([*stops, *(tokens.index(end) for end in _ENDS if end in tokens)])]
    ids = {"bos_token_id": stated.get(_id_key("bos")), "pad_token_id": stated.get(_id_key("padding"))}
    if not all(0 <= each < len(tokens) for each in (*stops, *ids.values()) if each is not None):
        raise ValueError("a special token lies outside its vocabulary")
    return ids | {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}


def keys_of(
    tokenizer: PreTrainedTokenizerBase, rows: int, stops: Sequence[int], is_chat: bool, inherited: Mapping[str, Any]
) -> dict[str, Any]:
    """`inherited` has a GGUF base's keys, which gain any new tokens. Raises ValueError for what GGUF can't store."""
    found = {key.removeprefix(_KEY): each for key, each in inherited.items() if key.startswith(_KEY)}
    found = found | {"pre": pre_tokenizer_name(inherited)} if found else _vocabulary(tokenizer, is_chat)
    known = len(found["tokens"])
    tokens = [*found["tokens"][:rows], *(f"[PAD{index}]" for index in range(known, rows))]
    types = [*found.get("token_type", [TokenType.NORMAL] * known), *[TokenType.UNUSED] * rows][:rows]
    for index, token in tokenizer.added_tokens_decoder.items():
        is_new = not inherited or index >= known
        if index < rows and (is_new or index in stops) and types[index] not in (TokenType.UNKNOWN, TokenType.BYTE):
            is_control = token.special or index in stops
            # llama.cpp prints the others as they are spelled, and Gemma's runs of spaces are among them.
            needs_spaces = not is_control and found["model"] == "llama"
            tokens[index] = token.content.replace(_SPACE, " ") if needs_spaces else token.content
            types[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    found |= {"tokens": tokens, "token_type": [*map(int, types)]}
    if "scores" in found:
        found["scores"] = [*found["scores"], *[-1e9] * rows][:rows]
    ids = {role: getattr(tokenizer, f"{name}_id") for name, role in _SPECIAL.items()}
    # The EOS token comes first, since templates name it. Stops that llama.cpp knows by their text need no key.
    others = sorted((each for each in stops if each != ids["eos"]), key=lambda each: tokens[each] in _ENDS)
    ids |= dict(zip(_STOPS[ids["eos"] is not None :], others, strict=False))
    found |= {f"{role}_token_id": each for role, each in ids.items() if each is not None and each < rows}
    return {_KEY + key: each for key, each in found.items()}


def _vocabulary(tokenizer: PreTrainedTokenizerBase, is_chat: bool) -> dict[str, Any]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    if backend is None or model["type"] != "BPE":
        raise ValueError("its tokenizer is not BPE")
    names = {index: token for token, index in model["vocab"].items()}
    tokens = [names.get(index, f"[PAD{index}]") for index in range(max(names) + 1)]
    types = [TokenType.NORMAL if index in names else TokenType.UNUSED for index in range(len(tokens))]
    if not model.get("byte_fallback"):
        merges = [" ".join(pair) for pair in model["merges"]]
        split = _name_split(backend, bool(model.get("ignore_merges")))
        return {"model": "gpt2", "pre": split, "tokens": tokens, "token_type": types, "merges": merges}
    # llama.cpp joins whichever pair gives the token with the highest score.
    ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(model["merges"])])}
    for index, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token) or token == model.get("unk_token"):
            types[index] = TokenType.UNKNOWN if token == model.get("unk_token") else TokenType.BYTE
    # llama.cpp adds a space after every special token or after none, and a chat begins with a special token.
    pieces = tokenizer.tokenize((tokenizer.eos_token or "") * is_chat + "a")
    found = {"scores": [-float(ranks.get(each, 1e9)) for each in tokens], "add_space_prefix": _SPACE in "".join(pieces)}
    return {"model": "llama", "pre": "default", "tokens": tokens, "token_type": types, **found}


def _name_split(backend: Any, keeps_words: bool) -> str:
    """llama.cpp's name for a pre-tokenizer that splits the sample as this one does."""
    pieces = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(SAMPLE)
    fitting = [name for name in _EXPORTED_SPLITS if _splitter(name).pre_tokenize_str(SAMPLE) == pieces]
    if not fitting:
        raise ValueError("its tokenizer splits text in a way that has no known name in llama.cpp")
    return min(fitting, key=lambda name: (name in _WHOLE_WORDS) != keeps_words)


def _splitter(name: str) -> Any:
    if name in _SPLITS:
        first: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in _SPLITS[name]]
    elif name in ("gpt-2", *_DIGITS_APART):
        first = [pre_tokenizers.Digits(individual_digits=True)] * (name in _DIGITS_APART)
    else:
        return None
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in _SPLITS)
    return pre_tokenizers.Sequence([*first, to_bytes])


def _with_added_tokens(backend: Any, given: Mapping[str, Any]) -> Any:
    """With the file's added tokens, at their places. transformers' builders add their classes' own, and skip some."""
    state, kinds = json.loads(backend.to_str()), (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    added = {index: kind for index, kind in enumerate(given.get("token_type", ())) if kind in kinds}
    vocabulary = {index: token for token, index in state["model"]["vocab"].items()}
    merged = {part for pair in state["model"]["merges"] for part in (*pair, "".join(pair))}
    state["added_tokens"] = []
    for index, kind in added.items():
        is_spaces = not given["tokens"][index].strip(" ")
        if vocabulary.get(index) not in merged and not is_spaces:
            vocabulary[index] = given["tokens"][index]
        if index in vocabulary:
            # llama.cpp finds a run of spaces before it merges anything. Here the normalizer has made them ▁ by then.
            normalized = is_spaces and given.get("add_prefix_space") is False
            token = {"id": index, "content": vocabulary[index], "special": kind != TokenType.USER_DEFINED}
            state["added_tokens"].append(token | _MATCH_EXACTLY | {"normalized": normalized})
    state["model"]["vocab"] = {token: index for index, token in vocabulary.items()}
    return type(backend).from_str(json.dumps(state))


def _template(stated: Mapping[str, Any]) -> Any:
    usual, names = stated.get("tokenizer.chat_template"), stated.get("tokenizer.chat_templates", ())
    return {"default": usual, **{name: stated[f"tokenizer.chat_template.{name}"] for name in names}} if names else usual


def _id_key(role: str) -> str:
    return f"{_KEY}{role}_token_id"
