"""Other names for a job's keys: the aliases that we accept, and advice for those that we don't."""

from collections.abc import Sequence
from difflib import get_close_matches

from trainboost import ConfigurationError

# Our short names, and the names that `trl sft` has for the same things.
ALIASES = {
    "model": "model_name_or_path",
    "data": "dataset_name",
    "output": "output_dir",
    "acceleration_framework_config_file": "accel",
    "overwrite_output_dir": "overwrite",
    "text_column": "dataset_text_field",
    "sheet": "dataset_config",
    # `trl sft` hands these to torchrun, or to `accelerate launch`.
    "nproc_per_node": "nproc",
    "num_processes": "nproc",
    "num_machines": "nnodes",
    "machine_rank": "node_rank",
    "main_process_ip": "master_addr",
    "main_process_port": "master_port",
}
# Our key, and what Axolotl, LLaMA-Factory and older trainers call it.
EQUIVALENTS = {
    "model": "base_model lora_model_dir adapter_name_or_path",
    "model_revision": "revision_of_model",
    "method": "rl stage",
    "use_peft": "adapter finetuning_type use_lora",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_target_linear lora_target",
    "lora_modules_to_save": "additional_target",
    "use_dora": "peft_use_dora",
    "use_rslora": "peft_use_rslora",
    "load_in_4bit": "quantization_bit",
    "use_bnb_nested_quant": "double_quantization",
    "data": "dataset dataset_dir pretraining_dataset",
    "data_weights": "interleave_probs",
    "eval_data": "test_datasets eval_dataset",
    "eval_fraction": "val_set_size val_size",
    "max_length": "sequence_len cutoff_len max_seq_length max_len",
    "packing": "sample_packing neat_packing",
    "eval_packing": "eval_sample_packing",
    "assistant_only_loss": "train_on_inputs train_on_prompt roles_to_train",
    "chat_template_path": "chat_template chat_template_jinja template",
    "add_tokens": "tokens add_special_tokens",
    "dataset_num_proc": "dataset_processes preprocessing_num_workers",
    "per_device_train_batch_size": "micro_batch_size batch_size",
    "per_device_eval_batch_size": "eval_batch_size",
    "num_train_epochs": "num_epochs",
    "learning_rate": "lr",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "warmup_steps": "warmup_ratio",
    "eval_strategy": "evals_per_epoch evaluation_strategy",
    "save_strategy": "saves_per_epoch",
    "resume_from_checkpoint": "auto_resume_from_checkpoints",
    "report_to": "wandb_project",
    "beta": "rl_beta dpo_beta pref_beta",
    "loss_type": "pref_loss",
}
NOT_NEEDED = (
    *("flash_attention", "flash_attn", "enable_liger_kernel", "use_unsloth", "pad_to_sequence_len", "group_by_length"),
    *("dataset_prepared_path", "overwrite_cache", "plot_loss", "resize_vocab"),
)


def unknown_keys_error(place: str, names: Sequence[str], known: Sequence[str]) -> ConfigurationError:
    """`names` are written as the user wrote them, with dashes if they are flags. `known` have none."""
    return ConfigurationError("\n".join(f"Unknown {place}: {name}. {_advice(name, known)}" for name in names))


def _advice(name: str, known: Sequence[str]) -> str:
    dashes, key = "--" if name.startswith("--") else "", name.lstrip("-").replace("-", "_")
    if key in NOT_NEEDED:
        return "trainboost doesn't need it, so remove it."
    for ours, theirs in EQUIVALENTS.items():
        if key in theirs.split():
            return f"Use {dashes}{ours}. Its value may differ: see docs/migrating.md."
    # Only a typo, or a name with words left out: a looser match is mostly another setting.
    longer = [each for each in dict.fromkeys(known) if {*key.split("_")} < {*each.split("_")}]
    nearest = get_close_matches(key, known, n=2, cutoff=0.8) or longer[:2]
    if not nearest:
        return "--help_all lists the known ones."
    return f"Did you mean {' or '.join(dashes + each for each in nearest)}?"
