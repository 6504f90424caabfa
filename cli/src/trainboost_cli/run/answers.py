"""Answers prompts with a loaded model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from trl import prepare_multimodal_messages

from trainboost_kit.data.shapes import as_lines

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from trainboost_kit.contracts.head import Model
    from trainboost_kit.models.training_record import PromptForm


def answer(model: "Model", tokenizer: "PreTrainedTokenizerBase", prompt: str, **options: Any) -> str:
    return answers(model, tokenizer, [prompt], **options)[0]


def answers(
    model: "Model",
    tokenizer: "PreTrainedTokenizerBase",
    prompts: Sequence[str],
    *,
    system: str | None = None,
    form: "PromptForm | None" = None,
    temperature: float = 0.0,
    pictures: Sequence[Any] = (),
    **options: Any,
) -> list[str]:
    """As one batch, so that each pass over the weights serves every prompt. `pictures` need a processor."""
    if pictures:
        chats = [prepare_multimodal_messages(_messages(prompt, system), list(pictures)) for prompt in prompts]
        settings = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
        inputs = tokenizer.apply_chat_template(
            chats, **settings, processor_kwargs={"padding": True, "padding_side": "left"}
        )
        inputs = inputs.to(model.device, dtype=model.dtype)
        rows = [
            ids[real > 0].tolist()
            for ids, real in zip(inputs.pop("input_ids"), inputs.pop("attention_mask"), strict=True)
        ]
        options |= inputs
    else:
        rows = [_encode(tokenizer, prompt, system, form) for prompt in prompts]
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    # Rows that end early are filled with it, so it must be a token that decoding skips.
    pad = next((each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id) if each is not None), 0)
    width = max(map(len, rows))
    ids = torch.tensor([[pad] * (width - len(row)) + row for row in rows], device=model.device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=model.device)
    options |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    tokens = model.eval().generate(input_ids=ids, attention_mask=mask, pad_token_id=pad, use_cache=True, **options)
    return [tokenizer.decode(row, skip_special_tokens=True) for row in tokens[:, width:]]


@torch.no_grad()
def classify(model: "Model", tokenizer: "PreTrainedTokenizerBase", text: str) -> str:
    """The likeliest label."""
    ids = tokenizer(text.strip("\n"), truncation=True, return_tensors="pt")["input_ids"]
    return model.config.id2label[model.eval()(input_ids=ids.to(model.device)).logits.argmax().item()]


def _encode(
    tokenizer: "PreTrainedTokenizerBase", prompt: str, system: str | None, form: "PromptForm | None"
) -> list[int]:
    processor, tokenizer = tokenizer, getattr(tokenizer, "tokenizer", tokenizer)
    if form == "lines":
        return tokenizer(as_lines([prompt.rstrip("\n")], system))["input_ids"]
    if form == "plain" or not processor.chat_template:
        return tokenizer(prompt)["input_ids"]
    messages = _messages(prompt, system)
    messages = messages if processor is tokenizer else prepare_multimodal_messages(messages)
    template = None if processor is tokenizer else processor.chat_template
    return tokenizer.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)["input_ids"]


def _messages(prompt: str, system: str | None) -> list[dict[str, Any]]:
    return [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text]
