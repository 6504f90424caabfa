# What the user's manual of releases 0.1 and 0.2 shows. Each name lists its arguments; "=" marks an optional one.
names:
- trainboost:PLUGIN_REGISTRATIONS
- trainboost:AccelerationFramework(configuration_file=)
- trainboost:AccelerationFramework.from_defaults(model_config)
- trainboost:AccelerationFramework.add_default_loader(self, model_config)
- trainboost:AccelerationFramework.set_options(self, path)
- trainboost:AccelerationFramework.enable(self, capability)
- trainboost:AccelerationFramework.disable(self, capability)
- trainboost:AccelerationFramework.provides(self, capability)
- trainboost:AccelerationFramework.memory_effects
- trainboost:AccelerationFramework.configuration(self)
- trainboost:AccelerationFramework.keep_only_loader(self)
- trainboost:AccelerationFramework.requires_custom_loading
- trainboost:AccelerationFramework.requires_augmentation
- trainboost:AccelerationFramework.requires_agumentation
- trainboost:AccelerationFramework.requires_adapters
- trainboost:AccelerationFramework.check_job(self, model_config, train_args, peft_config=)
- trainboost:AccelerationFramework.model_loader(self, model_path)
- trainboost:AccelerationFramework.augmentation(self, model, train_args=, modifiable_args=)
- trainboost:AccelerationFramework.callbacks(self, model=)
- trainboost:AccelerationFramework.get_callbacks_and_ready_for_train(self, model=, accelerator=)
- trainboost:AccelerationFramework.prepare(self, trainer)
- trainboost:AccelerationFramework.report(self)
- trainboost:ConfigurationError
- trainboost:InstalledPlugin(package, version, configuration_paths, plugin=, error=)
- trainboost:InstalledPlugin.plugin
- trainboost:InstalledPlugin.error
- trainboost:MissingPackageError
- trainboost:PatchRecord(name, patched=, left=, calls=, fallbacks=, backend=)
- trainboost:PatchRecord.calls
- trainboost:PatchRecord.backend
- trainboost:PatchRecord.active
- trainboost:PluginRegistration(plugin, configuration_paths)
- trainboost:PluginReport(package, version, patches)
- trainboost:PluginReport.backend
- trainboost:Report
- trainboost:Report.to_dict(self)
- trainboost:TrainboostError
- trainboost:UnsupportedModelError
- trainboost:boost(trainer, configuration=)
- trainboost:installed_plugins()
- trainboost:keep_freed_memory()
- trainboost:read_yaml(path)
- trainboost:return_freed_memory(least_size=)
- trainboost_kit.models.files:read_config(name)
- trainboost_kit.models.files:read_tokenizer(name)
- trainboost_fused_ops:add_lora(base_output, x, lora_a, lora_b, scale=, *, dropout=)
- trainboost_fused_ops:cross_entropy(logits, labels, *, reduction=, ignore_index=, logit_scale=, softcap=)
- trainboost_fused_ops:geglu(gate, up)
- trainboost_fused_ops:linear_log_probs(hidden, weight, labels, bias=, *, ignore_index=, logit_scale=, softcap=)
- trainboost_fused_ops:lora_linear(x, weight, bias, lora_a, lora_b, scale=, *, dropout=)
- trainboost_fused_ops:rms_norm(x, weight, eps=, *, offset=, dtype=)
- trainboost_fused_ops:rope(x, cos, sin)
- trainboost_fused_ops:swiglu(gate, up)
- trainboost_distributed:whole_parameters(model)
flags:
  bench: [--accel, --acceleration_framework_config_file, --allocator, --also, --completion_column, --config, --data, --data_encoding,
    --dataset-name, --dataset_config, --dataset_name, --dataset_text_field, --eval_fraction, --help_all, --json, --memory_budget,
    --messages_column, --model, --model-name-or-path, --model_name_or_path, --only, --output, --output-dir, --output_dir,
    --prompt_column, --rounds, --sheet, --steps, --text_column, --untimed]
  generate: [--batch_size, --dtype, --max_new_tokens, --memory_budget, --model, --prompt, --prompts, --raw, --seed, --system,
    --temperature, --trust_remote_code]
  merge: [--adapter, --as_is, --base, --dtype, --model, --output, --trust_remote_code]
  plan: [--accel, --acceleration_framework_config_file, --allocator, --allow_4bit, --completion_column, --config, --data,
    --data_encoding, --dataset-name, --dataset_config, --dataset_name, --dataset_text_field, --device, --devices, --eval_data,
    --eval_fraction, --help_all, --memory, --memory_budget, --messages_column, --model, --model-name-or-path, --model_name_or_path,
    --nproc, --output, --output-dir, --output_dir, --overwrite, --overwrite_output_dir, --prompt_column, --resume_from_checkpoint,
    --sample_prompt, --save, --sheet, --text_column]
  plugins: [--json, --schema]
  quantize: [--act_order, --bits, --completion_column, --damping, --data, --data_encoding, --dataset_config, --dataset_text_field,
    --eval_data, --eval_samples, --group_size, --max_length, --messages_column, --model, --no-act_order, --output, --prompt_column,
    --samples, --sheet, --sym, --text_column, --trust_remote_code]
  shard: [--model, --output]
  train: [--accel, --acceleration_framework_config_file, --allocator, --completion_column, --config, --data, --data_encoding,
    --dataset-name, --dataset_config, --dataset_name, --dataset_text_field, --eval_data, --eval_fraction, --help_all, --master_addr,
    --master_port, --memory_budget, --messages_column, --model, --model-name-or-path, --model_name_or_path, --nnodes, --node_rank,
    --nproc, --output, --output-dir, --output_dir, --overwrite, --overwrite_output_dir, --prompt_column, --resume_from_checkpoint,
    --sample_prompt, --sheet, --text_column]
  verify: [--accel, --acceleration_framework_config_file, --allocator, --batches, --completion_column, --config, --data,
    --data_encoding, --dataset-name, --dataset_config, --dataset_name, --dataset_text_field, --eval_fraction, --help_all,
    --memory_budget, --messages_column, --model, --model-name-or-path, --model_name_or_path, --output, --output-dir, --output_dir,
    --prompt_column, --sheet, --text_column]
keys:
  peft.quantization.auto_gptq: [bits, from_quantized, group_size, kernel, use_external_lib]
  peft.quantization.bitsandbytes: [double_quant, no_peft_model, quant_type]
  peft.quantization.fused_ops_and_kernels: [base_layer, fast_loss, fast_mlp, fast_rms_layernorm, fast_rope_embeddings, fused_lora]
  training.attention.padding_free: [method, share_prefixes]
  training.dataloader.multipack: [max_tokens, num_processes]
  training.distributed.ddp: [bucket_cap_mb, reduce_dtype]
  training.distributed.fsdp: [buffer_dtype, cpu_offload, full_precision_modules, param_dtype, reduce_dtype, reshard_after_forward]
  training.distributed.pipeline_parallel: [microbatches, stages]
  training.distributed.tensor_parallel: [degree]
  training.fused_ops_and_kernels: [base_layer, fast_loss, fast_mlp, fast_rms_layernorm, fast_rope_embeddings, fused_lora]
  training.layer_streaming: [memory_budget, resident_layers]
  training.moe.megablocks: [ep_degree, mlp_impl]
  training.moe.scattermoe: [ep_degree, mlp_impl]
