"""The private names of TRL, and of the data sets that it takes."""

from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerFast

REDIRECTION = "_forward_redirection"
"""The distillation trainer's attribute that runs a function inside a wrapper's forward, with that wrapper's hooks."""
HEAD_SWITCH = "_use_triton"
"""The global that TRL's head reads only to choose between scoring the labelled tokens and scoring all."""
TOKENIZE = "_tokenize"
"""The global through which the trainers tokenise one text or conversation."""


def prepare_sft_rows(
    trainer_class: Any,
    rows: Any,
    processor: Any,
    args: Any,
    chat_template: str | None,
    completion_only: bool,
    packing: bool = False,
) -> Any:
    """`SFTTrainer`'s tokenising, without a trainer, since making one takes a model."""
    tokenizer = getattr(processor, "tokenizer", processor)
    trainer = SimpleNamespace(_tokenizer=tokenizer, chat_template=chat_template, completion_only_loss=completion_only)
    return trainer_class._prepare_dataset(trainer, rows, processor, args, packing, None, "train")


def prepare_rows(trainer_class: Any, rows: Any, processor: Any, args: Any) -> Any:
    """The DPO, KTO or reward trainer's tokenising, without a trainer. KTO's neither shuffles nor adds KL rows."""
    trainer = SimpleNamespace(_tokenizer=getattr(processor, "tokenizer", processor), calculate_KL=False)
    return trainer_class._prepare_dataset(trainer, rows, processor, args, "eval")


def allow_uneven_pictures(trainer: Any) -> None:
    """The online trainers expect every prompt to have as many pictures as the others."""
    tokenize, generate = trainer._tokenize_prompts, trainer._generate_and_score_completions
    score = getattr(trainer, "_get_per_token_logps_and_entropies", None)

    def tokenize_prompts(prompts: Any) -> Any:
        ids, images, fields = tokenize(prompts)
        return ids, images and [each or [] for each in images], fields  # no processor takes TRL's None

    def by_row(batch: dict[str, Any]) -> dict[str, Any]:
        """Idefics pads to an entry for each row. TRL takes them for one for each picture if the totals agree."""
        pixels = batch.get("pixel_values")
        is_padded = pixels is not None and pixels.ndim == 5 and batch.get("pixel_attention_mask") is not None
        return batch | {"num_images": [1] * len(pixels)} if pixels is not None and is_padded else batch

    trainer._tokenize_prompts = tokenize_prompts
    trainer._generate_and_score_completions = lambda inputs: by_row(generate(inputs))
    if score:
        trainer._get_per_token_logps_and_entropies = lambda *args, **kwargs: score(*args, **by_row(kwargs))


def pending_metrics(trainer: Any, mode: str) -> dict[str, list[float]]:
    """The values, one for each batch, whose means the next log will show. Plain `Trainer` keeps none."""
    return getattr(trainer, "_metrics", {}).get(mode, {})


def pending_rollouts(trainer: Any) -> dict[str, Any]:
    """The completions that an online trainer still trains on, and its count of batches."""
    return {"batches": trainer._buffered_inputs, "count": trainer._step}


def restore_rollouts(trainer: Any, pending: dict[str, Any]) -> None:
    trainer._buffered_inputs, trainer._step = pending["batches"], pending["count"]


def trained_tokens(trainer: Any) -> int:
    """So far, over all ranks."""
    return trainer._total_train_tokens


def fingerprint(dataset: Any) -> str:
    return dataset._fingerprint


def encodes_plainly(tokenizer: Any) -> bool:
    """Whether it hands each text straight to its Rust back end. Code Llama's, for one, looks for a gap to fill."""
    methods = "__call__", "_encode_plus", "apply_chat_template"
    return all(getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name) for name in methods)


def tokenizer_state(tokenizer: Any) -> dict[str, Any]:
    """What decides its tokens. A fast tokenizer's back end holds the vocabulary, so the copy in Python is left out."""
    copies = ("_vocab", "_merges") if isinstance(tokenizer, PreTrainedTokenizerFast) else ()
    return {name: value for name, value in vars(tokenizer).items() if name not in (*copies, "deprecation_warnings")}
