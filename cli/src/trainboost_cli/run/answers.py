"""Answers prompts with a loaded model."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedTokenizerBase
from trl import prepare_multimodal_messages

from trainboost import ConfigurationError
from trainboost_cli.job.rendering import start_token, without_start
from trainboost_cli.job.vocabulary import tokenizer_of
from trainboost_cli.methods.classify import tokenize_texts
from trainboost_kit.contracts.head import Model
from trainboost_kit.data.fields import Example
from trainboost_kit.data.messages import Message
from trainboost_kit.data.shapes import as_lines
from trainboost_kit.models.files import context_length, count_positions
from trainboost_kit.models.generation import require_finite
from trainboost_kit.models.training_record import PromptForm


class _RequireFinite(LogitsProcessor):
    """A class, since transformers reads its signature for each token, which takes far longer for a function."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        return require_finite(scores)


def answers(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    examples: Sequence[Example],
    *,
    system: str | None = None,
    form: PromptForm | None = None,
    temperature: float = 0.0,
    pictures: Sequence[Any] = (),
    **options: Any,
) -> list[str]:
    """Generate an answer for each example, in one batch. `pictures` need a processor in place of the tokenizer.

    A prompt is text or messages. With `pictures`, the first example's tools and `chat_template_kwargs` serve for all.
    """
    if pictures:
        chats = [prepare_multimodal_messages(_messages(each["prompt"], system), list(pictures)) for each in examples]
        settings = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
        inputs = tokenizer.apply_chat_template(
            chats, **settings, **_variables(examples[0]), processor_kwargs={"padding": True, "padding_side": "left"}
        )
        inputs = inputs.to(model.device, dtype=model.dtype)
        pairs = zip(inputs.pop("input_ids"), inputs.pop("attention_mask"), strict=True)
        rows = [ids[real > 0].tolist() for ids, real in pairs]
        options |= inputs
    else:
        rows = [encode_prompt(tokenizer, each, form, system) for each in examples]
    tokenizer = tokenizer_of(tokenizer)
    # Rows that end early are filled with it, so it must be a token that decoding skips.
    pad = next((each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id) if each is not None), 0)
    width = max(map(len, rows))
    if positions := count_positions(model.config.get_text_config()):
        if width >= positions:
            raise ConfigurationError(
                f"A prompt has {width:,} tokens, and the model {positions:,} positions. Shorten it."
            )
        options["max_new_tokens"] = min(options.get("max_new_tokens") or positions, positions - width)
    ids = torch.tensor([[pad] * (width - len(row)) + row for row in rows], device=model.device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=model.device)
    options |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options["logits_processor"] = LogitsProcessorList([_RequireFinite()])
    options["remove_invalid_values"] = False  # which would hide them
    tokens = model.eval().generate(input_ids=ids, attention_mask=mask, pad_token_id=pad, use_cache=True, **options)
    return [tokenizer.decode(row, skip_special_tokens=True) for row in tokens[:, width:]]


@torch.no_grad()
def classify(model: Model, tokenizer: PreTrainedTokenizerBase, example: Example) -> str:
    """The likeliest label of its prompt, or of that and its `text_pair`."""
    texts = {"text": [_text(_messages(example["prompt"], None)[-1]).strip("\n")]}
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
    processor, tokenizer, messages = tokenizer, tokenizer_of(tokenizer), _messages(example["prompt"], system)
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


def _messages(prompt: str | list[Message], system: str | None) -> list[Message]:
    """The prompt as messages, after `system` unless it has a system message of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    needs_system = system and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if needs_system else messages


def _text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
