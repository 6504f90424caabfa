"""The private names of other libraries: each is still where we expect it, and none is used outside `compat`."""

import ast
import inspect
import re
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest

from trainboost_kit.compat.cpu_allocator import SYMBOLS

ROOT = Path(__file__).parents[2]

# A name counts as present if the owner has it, or assigns or reads it in its source.
IN_COMPAT = {
    "torch": "_C _dynamo _functorch _guards _subclasses _foreach_add_ _foreach_copy_ _foreach_mul_",
    "torch.utils": "_python_dispatch _pytree",
    "torch.utils._python_dispatch": "_disable_current_modes",
    "torch._C": "_autograd _len_torch_dispatch_stack _are_functorch_transforms_active _current_graph_task_id "
    "_get_fp32_precision_getter _disabled_torch_function_impl _current_autograd_node",
    "torch._C._autograd": "_top_saved_tensors_default_hooks _get_current_graph_task_keep_graph _get_sequence_nr",
    "torch.autograd.graph:Node": "_sequence_nr",
    "torch.cuda.memory": "_cuda_endAllocateToPool",
    "torch._C._functorch": "_add_batch_dim _unwrap_batched",
    "torch.autograd.forward_ad": "_current_level",
    "torch._dynamo.utils": "_disable_side_effect_safety_checks_for_current_subtracer",
    "torch._ops:OpOverload": "_schema",
    "torch:Tensor": "_make_wrapper_subclass _post_accumulate_grad_hooks _backward_hooks _version",
    "torch:ops.aten": "_unsafe_view _to_copy _flash_attention_forward _flash_attention_backward "
    "_efficient_attention_forward _efficient_attention_backward _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_cudnn_attention_backward",
    "torch:ops.mkldnn": "_linear_pointwise",
    "torch.nn:Module": "_compiled_call_impl _call_impl",
    "torch.nn.modules.module": "_global_forward_pre_hooks _global_forward_hooks _global_backward_pre_hooks "
    "_global_backward_hooks",
    "torch.nn.modules.conv": "_ConvNd",
    "torch.nn.parallel:DistributedDataParallel": "_ddp_params_and_buffers_to_ignore",
    "transformers:PreTrainedConfig": "_attn_implementation _attn_implementation_internal _experts_implementation "
    "_experts_implementation_internal _is_quantized",
    "transformers:PreTrainedModel": "_loss_function _gradient_checkpointing_func _supports_sdpa "
    "_hf_peft_config_loaded _set_gradient_checkpointing _keys_to_ignore_on_load_unexpected _tied_weights_keys",
    "transformers.core_model_loading": "_weight_conversions",
    "transformers.integrations.moe": "_apply_gate",
    "transformers.utils.hub": "_raise_exceptions_for_missing_entries",
    "transformers:Trainer": "_get_output_dir _save _save_checkpoint _save_optimizer_and_scheduler "
    "_push_from_checkpoint _load_from_checkpoint _load_optimizer_and_scheduler _load_rng_state _load_best_model "
    "_tr_loss _get_train_sampler _maybe_log_save_evaluate",
    "transformers:TrainingArguments": "_n_gpu",
    "accelerate.hooks": "_hf_hook _old_forward",
    "peft.tuners.lora.layer": "_did_swap_in_out_features",
    "peft.tuners.tuners_utils:BaseTunerLayer": "_active_adapter _disable_adapters",
    "trl:SFTTrainer": "_prepare_dataset _tokenizer _total_train_tokens",
    "trl:GRPOTrainer": "_compute_loss _get_per_token_logps_and_entropies _prepare_inputs _metrics _step "
    "_buffered_inputs _calculate_rewards _tokenize_prompts _generate_and_score_completions _generate_single_turn "
    "_generate _tool_call_loop _get_tool_suffix_ids _sync_tool_dicts _async_tool_dicts _is_vlm",
    "trl.trainer.dpo_trainer": "_tokenize",
    "transformers:GPT2Tokenizer": "_vocab _merges _encode_plus",
    "trl:DistillationTrainer": "_forward_redirection _compute_loss",
    "trl.generation.vllm_generation:VLLMGeneration": "_iter_named_params",
    "trl.trainer.distillation_trainer": "_chunked_divergence_loss",
    "transformers:GenerationMixin": "_get_stopping_criteria _get_logits_processor",
    "transformers:LlavaProcessor": "_get_num_multimodal_tokens",
    "datasets:Dataset": "_fingerprint",
    "os:environ": "_data",
    "triton._C.libtriton": "native_specialize_impl",
    "flash_attn.flash_attn_interface": "_flash_attn_varlen_backward",
}
# These are spread over a library, and the oldest supported versions lack some.
IN_PINNED_VERSIONS = {
    "transformers": "_is_expert_parallel _device_mesh _fsdp_size _is_distributed_loading_by_transformers _mesh_manager "
    "_tp_size _is_fsdp_managed_module _mixed_mesh_grads",
    "kernels": "_kernel_repo _kernel_funcs",
    "trl": "_use_triton",
}
# Read on each call of a patch, or overridden by one of our subclasses.
SPELLED_WHERE_USED = {
    "torch.nn:Module": "_modules _parameters _buffers _non_persistent_buffers_set _forward_pre_hooks _forward_hooks "
    "_backward_pre_hooks _backward_hooks _apply _load_from_state_dict _save_to_state_dict",
    "transformers.quantizers:HfQuantizer": "_process_model_before_weight_loading _process_model_after_weight_loading "
    "_dequantize",
    "argparse:ArgumentParser": "_actions",
}
ONLY_IN_OLDER_VERSIONS = {"_is_stateful"}
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}


def names_in(*tables):
    return {name for table in tables for names in table.values() for name in names.split()}


def is_in(owner, name):
    if hasattr(owner, name):
        return True
    parts = [each for each in getattr(owner, "__mro__", [owner]) if each is not object]
    return any(re.search(rf"\b{name}\b", inspect.getsource(each)) for each in parts)


@pytest.mark.parametrize(
    ("place", "names"), [*IN_COMPAT.items(), *SPELLED_WHERE_USED.items()], ids=lambda text: text[:30]
)
def test_no_private_name_has_moved(place, names):
    pytest.importorskip(re.split(r"[.:]", place)[0])
    import_module("trainboost_kit.compat.dynamo")  # torch imports its compiler only on demand
    owner = resolve_name(place)
    assert not [name for name in names.split() if not is_in(owner, name)], f"these have moved from {place}"


@pytest.mark.parametrize("library", IN_PINNED_VERSIONS)
def test_no_private_name_has_left_the_pinned_versions(library):
    if not find_spec(library) or f"{library}=={version(library)}" not in (ROOT / "requirements.txt").read_text():
        pytest.skip("not the pinned version")
    paths = [path for path in Path(find_spec(library).origin).parent.rglob("*.py") if "models" not in path.parts]
    words = {word for path in paths for word in re.findall(r"\b_\w+", path.read_text(encoding="utf-8"))}
    assert not set(IN_PINNED_VERSIONS[library].split()) - words, f"these have left {library}"


def private_names(path, with_strings):
    """Those that the file takes from other objects and modules."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        found = []
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            found = [node.attr]
        elif isinstance(node, ast.ImportFrom):
            found = [*node.module.split("."), *(each.name for each in node.names)]
        elif isinstance(node, ast.keyword):
            found = [node.arg]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            found = [getattr(node.args[1], "value", None)]
        elif with_strings and isinstance(node, ast.Constant):
            found = [node.value]
        yield from (name for name in found if isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name))


def defined_in(path):
    return set(
        re.findall(r"(?:def |self\.|^ *|  \w+\.)(_\w+)(?=[(:,]| =)", path.read_text(encoding="utf-8"), re.MULTILINE)
    )


def test_every_private_name_is_listed_here():
    listed, unlisted = names_in(IN_COMPAT, IN_PINNED_VERSIONS) | ONLY_IN_OLDER_VERSIONS, {}
    listed |= set(SYMBOLS)  # test_buffers.py looks these up
    for path in (*ROOT.glob("*/src/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py")):
        if {"testing", "devtools"} & {*path.relative_to(ROOT).parts}:  # the simulated GPU and the interpreter need more
            continue
        is_compat = "compat" in path.parts
        allowed = listed if is_compat else names_in(SPELLED_WHERE_USED) | NAMED_TUPLE | (defined_in(path) - listed)
        unlisted |= dict.fromkeys(set(private_names(path, is_compat)) - allowed, path.name)
    assert not unlisted, "reach these through trainboost_kit.compat, and list them above"
