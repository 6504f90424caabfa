"""The peak that `trainboost plan` computes, against the tensor memory that the same job is measured to hold."""

import gc
import tempfile

from running import OUTPUT

_SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_CHECKPOINTED = "--activation_checkpointing true"
_EXPERTS = "--lora_target_modules q_proj k_proj v_proj o_proj --lora_target_parameters gate_up_proj down_proj"

# The model, rows of 512 tokens in a batch, and flags over those of the reference job.
JOBS = [
    (_SMOL.format("135M"), 2, ""),
    (_SMOL.format("135M"), 2, _CHECKPOINTED),
    (_SMOL.format("135M"), 1, "--use_peft false"),
    (_SMOL.format("360M"), 1, "--lora_dropout 0.05"),
    (_SMOL.format("360M"), 1, "--load_in_4bit"),
    (_SMOL.format("1.7B"), 1, ""),
    (_GRANITE, 1, _EXPERTS),
]


def check_plans() -> None:
    for model, rows, flags in JOBS:
        argv = ["--model", model, "--per_device_train_batch_size", str(rows), "--activation_checkpointing", "false"]
        computed, measured = compute_and_measure([*argv, *flags.split(), "--data", str(OUTPUT / "full-rows.jsonl")])
        print(
            f"{model}, {rows} x 512 tokens {flags}: computed {computed / 1e9:.2f} GB, "
            f"measured {measured / 1e9:.2f} GB ({computed / measured - 1:+.1%})",
            flush=True,
        )
        gc.collect()


def compute_and_measure(argv: list[str]) -> tuple[int, int]:
    """Over two steps, since only the second holds the optimizer's state."""
    from transformers import PrinterCallback

    from trainboost_cli.job.arguments import LEAVE_NO_TRACE, make_job, read_values
    from trainboost_cli.job.flags import job_parser, read_flags
    from trainboost_cli.job.loading import gather_inputs
    from trainboost_cli.job.precision import precision_of
    from trainboost_cli.memory.fitting import describe_job
    from trainboost_cli.run.building import build_trainer
    from trainboost_devtools.tensor_memory import training_peak

    values = read_values(*read_flags(job_parser("train", ""), ["--config", "benchmarks/reference.yaml", *argv]))
    with tempfile.TemporaryDirectory() as output:
        job = make_job(values, **LEAVE_NO_TRACE, max_steps=2, output_dir=output)
        inputs = gather_inputs(job)
        way = describe_job(job, precision_of(job), inputs.config, None)
        computed = way.with_step(checkpointing=job.args.activation_checkpointing).peak(memory=0)
        trainer, _ = build_trainer(job, inputs=inputs)
        trainer.remove_callback(PrinterCallback)
        return computed, training_peak(trainer)
