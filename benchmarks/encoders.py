"""A BERT classifier and flan-t5-small on uneven rows, under `boost` and under stock, with their own dropout.

BERT classifies each row's prompt, and T5 learns its completion. Every contender trains once on the same rows.
"""

import argparse
import json
import tempfile
import time
from itertools import islice, product
from pathlib import Path
from typing import Any

import transformers as tf
from peft import LoraConfig, get_peft_model

from trainboost import boost

_MODELS = {"bert": "google-bert/bert-base-uncased", "t5": "google/flan-t5-small"}
_CONTENDERS: dict[str, dict[str, Any]] = {
    "stock": {},
    "stock-grouped": {"train_sampling_strategy": "group_by_length"},
    "stock-bfloat16": {"bf16": True},
    "ours": {},
    "ours-bfloat16": {"bf16": True},
}


class _Clock(tf.TrainerCallback):
    seconds = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.seconds -= time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds += time.perf_counter()


def make_trainer(kind: str, tuning: str, contender: str, options: argparse.Namespace, folder: str) -> tf.Trainer:
    tokenizer, is_paired = tf.AutoTokenizer.from_pretrained(_MODELS[kind]), kind == "t5"
    with options.data.open() as lines:
        rows = [json.loads(line) for line in islice(lines, options.steps * options.batch)]
    examples = []
    for at, row in enumerate(rows):
        prompt, answer = (
            tokenizer(row[part][-1]["content"], truncation=True, max_length=options.max_length)
            for part in ("prompt", "completion")
        )
        examples.append({**prompt, "labels": answer["input_ids"] if is_paired else at % 2})
    tf.set_seed(0)
    head = tf.AutoModelForSeq2SeqLM if is_paired else tf.AutoModelForSequenceClassification
    model = head.from_pretrained(_MODELS[kind])
    collator = tf.DataCollatorForSeq2Seq(tokenizer, model) if is_paired else tf.DataCollatorWithPadding(tokenizer)
    if tuning == "lora":
        task = "SEQ_2_SEQ_LM" if is_paired else "SEQ_CLS"
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type=task))
    flags = {"use_cpu": True, "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "num_train_epochs": 1}
    flags |= {"per_device_train_batch_size": options.batch, **_CONTENDERS[contender]}
    trainer = tf.Seq2SeqTrainer if is_paired else tf.Trainer
    return trainer(model, tf.Seq2SeqTrainingArguments(folder, **flags), collator, examples)


def _seconds(kind: str, tuning: str, contender: str, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(kind, tuning, contender, options, folder)
        framework = boost(trainer) if contender.startswith("ours") else None
        trainer.remove_callback(tf.PrinterCallback)
        rows = trainer.train_dataset
        trainer.train_dataset = sorted(rows, key=lambda row: len(row["input_ids"]))[:3]
        trainer.train()  # to warm up
        trainer.train_dataset = rows
        trainer.add_callback(clock := _Clock())
        trainer.train()
    if framework and not framework.report()["PaddingFreePlugin"].patches["unpadding"].active:
        raise SystemExit(f"The model was not unpadded:\n{framework.report()}")
    return clock.seconds


def parse(flags: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with conversational prompts and completions")
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=[*_MODELS])
    parser.add_argument("--tunings", nargs="+", choices=("full", "lora"), default=["full", "lora"])
    usual = [name for name in _CONTENDERS if name != "stock-bfloat16"]  # emulated, on most CPUs
    parser.add_argument("--contenders", nargs="+", choices=_CONTENDERS, default=usual)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--max_length", type=int, default=256)
    return parser.parse_args(flags)


def main() -> None:
    options = parse()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    for kind, tuning in product(options.models, options.tunings):
        found: dict[str, float] = {}
        for contender in options.contenders:
            seconds = found[contender] = _seconds(kind, tuning, contender, options)
            ratios = [f"{found[name] / seconds:.2f}x {name}" for name in found if "stock" in name and name != contender]
            print(f"{kind} {tuning} {contender}: {seconds / options.steps:.2f} s a step", *ratios, sep=", ", flush=True)


if __name__ == "__main__":
    main()
