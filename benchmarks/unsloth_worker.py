"""One timed Unsloth run. Takes a file that describes the job, and prints its result last."""

import json
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any


def main(job: dict[str, Any], padding_free: bool) -> dict[str, Any]:
    loader = import_module("unsloth").FastLanguageModel  # it must be imported before transformers and TRL
    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    common = {"max_seq_length": job["max_length"] * job["batch"], "use_gradient_checkpointing": False}
    dtype = getattr(torch, job["dtype"])
    model, tokenizer = loader.from_pretrained(job["model"], dtype=dtype, load_in_4bit=False, **common)
    model = loader.get_peft_model(model, **job["lora"], **common)
    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(
            folder,
            per_device_train_batch_size=job["batch"],
            max_steps=1 + job["steps"],
            max_length=None,
            padding_free=padding_free,
            gradient_checkpointing=False,
            gradient_accumulation_steps=1,
            use_cpu=True,
            bf16=dtype == torch.bfloat16,
            save_strategy="no",
            report_to="none",
            **job["training"],
        )
        trainer: Any = SFTTrainer(model, args, train_dataset=Dataset.from_list(job["rows"]), processing_class=tokenizer)
        step, tokens, ends = trainer.training_step, [], []

        def counted_step(model: Any, batch: dict[str, Any], *others: Any) -> Any:
            mask = batch.get("attention_mask")
            tokens.append(batch["input_ids"].numel() if mask is None else int(mask.sum()))
            return step(model, batch, *others)

        class Clock(import_module("transformers").TrainerCallback):  # type: ignore[misc]
            def on_step_end(self, *args: Any, **kwargs: Any) -> None:
                ends.append(time.perf_counter())

        trainer.training_step = counted_step
        trainer.add_callback(Clock())
        loss = trainer.train().training_loss
    status = Path("/proc/self/status").read_text()
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
    work = {"tokens": sum(tokens[1:]), "seconds": ends[-1] - ends[0]}
    return work | {"precision": job["dtype"], "loss": loss, "peak_bytes": peak}


if __name__ == "__main__":
    print(f"\n{json.dumps(main(json.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2] == 'padding-free'))}")
