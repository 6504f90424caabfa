"""Answers prompts with a loaded model."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from trl import prepare_multimodal_messages

from trainboost_cli.job.rendering import start_token, without_start
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_cli.methods.classify import tokenize_texts
from trainboost_kit.contracts.head import Model
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import Message
from trainboost_kit.data.shapes import as_lines
from trainboost_kit.models.engine import GREEDY, Sampling, engine_of, generate_options
from trainboost_kit.models.files import context_length
from trainboost_kit.models.generation import require_finite
from trainboost_kit.models.training_record import PromptForm


def answers(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    examples: Iterable[Example],
    *,
    max_new_tokens: int,
    system: str | None = None,
    form: PromptForm | None = None,
    pictures: Sequence[Any] = (),
    batch_size: int = 1,
    sampling: Sampling = GREEDY,
) -> Iterator[str]:
    """In the examples' order. `pictures` go before each prompt, and need a processor in place of the tokenizer."""
    if pictures:
        for variables, group in groupby(examples, _variables):  # a processor renders a batch with one set of them
            asked = (as_conversation(each["prompt"], system) for each in group)
            chats = (prepare_multimodal_messages(each, list(pictures)) for each in asked)
            while batch := list(islice(chats, batch_size)):
                yield from _answer_pictures(model, tokenizer, batch, variables, max_new_tokens, sampling)
        return
    prompts = (encode_prompt(tokenizer, each, form, system) for each in examples)
    completions = engine_of(model).generate(prompts, max_new_tokens, batch_size, sampling)
    yield from in_order((each.index, decode(tokenizer, each.tokens)) for each in completions)


def in_order(numbered: Iterable[tuple[int, str]]) -> Iterator[str]:
    waiting, due = {}, 0
    for index, text in numbered:
        waiting[index] = text
        while due in waiting:
            yield waiting.pop(due)
            due += 1


def _answer_pictures(
    model: Model, processor: Any, chats: list[Any], variables: dict[str, Any], max_new_tokens: int, sampling: Sampling
) -> list[str]:
    """An engine takes only tokens, so this calls the model's own `generate`."""
    tokenizer = tokenizer_of(processor)
    settings = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    inputs = processor.apply_chat_template(
        chats, **settings, **variables, processor_kwargs={"padding": True, "padding_side": "left"}
    )
    # Rows that end early are filled with it, so it must be a token that decoding skips.
    pad = next((each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id) if each is not None), 0)
    inputs = inputs.to(model.device, dtype=model.dtype)
    tokens = model.eval().generate(
        **inputs, max_new_tokens=max_new_tokens, pad_token_id=pad, **generate_options(sampling)
    )
    return [decode(tokenizer, row) for row in tokens[:, inputs["input_ids"].shape[1] :].tolist()]


def decode(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    """Spaces stay as the model wrote them. Tidying them would change text that is shown already."""
    return tokenizer_of(tokenizer).decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def stream_text(tokenizer: PreTrainedTokenizerBase, tokens: Iterable[int], seen: list[int]) -> Iterator[str]:
    """The text that each token adds. A character of several tokens waits for the last. `seen` gets the tokens."""
    shown = 0
    for token in tokens:
        seen.append(token)
        text = decode(tokenizer, seen).rstrip("\ufffd")
        yield text[shown:]
        shown = max(shown, len(text))
    yield decode(tokenizer, seen)[shown:]


@torch.no_grad()
def classify(model: Model, tokenizer: PreTrainedTokenizerBase, example: Example) -> str:
    """The likeliest label of its prompt, or of that and its `text_pair`."""
    texts = {"text": [_text(as_conversation(example["prompt"], None)[-1]).strip("\n")]}
    texts |= {"text_pair": [example["text_pair"]]} if "text_pair" in example else {}
    limit = context_length(model.config.get_text_config())
    inputs = {
        name: torch.tensor(ids, device=model.device) for name, ids in tokenize_texts(texts, tokenizer, limit).items()
    }
    return model.config.id2label[require_finite(model.eval()(**inputs).logits).argmax().item()]


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, example: Example, form: PromptForm | None, system: str | None = None
) -> list[int]:
    """The tokens that an answer follows. It reads `prompt`, and any `tools` and `chat_template_kwargs`."""
    processor, tokenizer, messages = tokenizer, tokenizer_of(tokenizer), as_conversation(example["prompt"], system)
    if form in ("lines", "plain") or not processor.chat_template:
        system = "\n\n".join(_text(each) for each in messages if each["role"] == "system")
        turns = [_text(each) for each in messages if each["role"] != "system"]
        is_alone = form != "lines" and len(messages) == 1
        text = turns[0] if is_alone else as_lines((each.rstrip("\n") for each in turns), system)
        if start := start_token(tokenizer):
            text = without_start({"text": text}, start)["text"]
        return tokenizer(text)["input_ids"]
    messages = messages if processor is tokenizer else prepare_multimodal_messages(messages)
    options = {"chat_template": None if processor is tokenizer else processor.chat_template, **_variables(example)}
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def _variables(example: Example) -> dict[str, Any]:
    return {"tools": example.get("tools"), **(example.get("chat_template_kwargs") or {})}


def as_conversation(prompt: str | list[Message], system: str | None) -> list[Message]:
    """The prompt as messages, after `system` unless it has a system message of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    needs_system = system and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if needs_system else messages


def _text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
