"""Every pair of plugins, and the usual larger stacks: each equals stock, or is refused before any weights load.

The tables of docs/configuration.md are made from the lists here.
"""

import re
from dataclasses import replace
from importlib.metadata import requires
from itertools import combinations
from math import prod
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, PreTrainedModel

from trainboost import AccelerationFramework, ConfigurationError, installed_plugins
from trainboost_devtools.jobs import TinyJob, assert_like_one_process
from trainboost_kit.testing.models import ADAPTATIONS, lora_config, tiny_model

SECTIONS = {
    "fused ops": {"training.fused_ops_and_kernels": {}},
    "padding-free": {"training.attention.padding_free": {}},
    "multipack": {"training.attention.padding_free": {}, "training.dataloader.multipack": {}},
    "GPTQ": {"peft.quantization.auto_gptq": {}},
    "NF4": {"peft.quantization.bitsandbytes": {}},
    "GGUF, AWQ": {"peft.quantization.prequantized": {}},
    "MoE": {"training.moe.megablocks": {}},
    "budget": {"training.long_context": {}},
    "streaming": {"training.layer_streaming": {"resident_layers": 0}},
    "DDP": {"training.distributed.ddp": {}},
    "FSDP": {"training.distributed.fsdp": {}},
    "tensor": {"training.distributed.tensor_parallel": {}},
    "pipeline": {"training.distributed.pipeline_parallel": {}},
    "expert": {"training.moe.megablocks": {"ep_degree": 2}},
}
GRAPHS = {"training.attention.padding_free": {}, "training.cuda_graphs": {"when": "always"}}
"""These need a GPU, so they have a walk of their own."""
WEIGHTS = ("GPTQ", "NF4", "GGUF, AWQ")
SPLITS = ("tensor", "pipeline", "expert")
LAYOUTS = ("DDP", "FSDP", *SPLITS)
NEVER_REPLAYED = dict.fromkeys(("budget", "streaming"), "budget") | dict.fromkeys(("FSDP", *SPLITS), "among ranks")
REFUSED = {
    **dict.fromkeys(combinations(WEIGHTS, 2), "Only one plugin can load"),
    **{(weights, split): "can't split quantised" for weights in WEIGHTS for split in SPLITS},
    **{("budget", split): "in lockstep" for split in SPLITS},
    ("GGUF, AWQ", "streaming"): "rearranged as they load",
    **{("streaming", layout): "layer_streaming" for layout in LAYOUTS},
    ("DDP", "FSDP"): "'ddp' and 'fsdp'",
    ("FSDP", "pipeline"): "pipeline_parallel",
    ("tensor", "expert"): "ep_degree",
    ("pipeline", "expert"): "ep_degree",
}
KERNELS = ("fused ops", "padding-free")
LARGER = [
    (*KERNELS, "GPTQ"),
    (*KERNELS, "NF4"),
    (*KERNELS, "MoE"),
    (*KERNELS, "NF4", "MoE"),
    (*KERNELS, "GPTQ", "MoE", "streaming"),
    (*KERNELS, "multipack", "DDP"),
    (*KERNELS, "multipack", "NF4", "FSDP"),
    (*KERNELS, "NF4", "MoE", "FSDP"),
    (*KERNELS, "FSDP", "tensor"),
    (*KERNELS, "tensor", "pipeline"),
    (*KERNELS, "MoE", "FSDP", "expert"),
]
FMS_FORMS = {
    "fused ops under peft": {
        "peft.quantization.auto_gptq": {"kernel": "triton_v2", "from_quantized": True, "use_external_lib": False},
        "peft.quantization.fused_ops_and_kernels": {"base_layer": "auto_gptq", "fast_loss": "fused_ce_liger"},
    },
    "multipack": {
        "training.attention.padding_free": {"method": "huggingface"},
        "training.dataloader.multipack": {"num_processes": 16},
    },
    "scattermoe": {"training.moe.scattermoe": {"ep_degree": 1}},
}

pytestmark = pytest.mark.filterwarnings("ignore:Rounding", "ignore:There is no GPU")


def nested(sections):
    plugins = {}
    for path, section in sections.items():
        node = plugins
        for key in path.split("."):
            node = node.setdefault(key, {})
        node.update(section)
    return plugins


def sections_of(stack):
    return {path: section for name in stack for path, section in SECTIONS[name].items()}


def ranks_of(stack):
    return prod(2 for name in stack if name in LAYOUTS)


def round_to_fp8(folder):
    tensors, config = load_file(folder / "model.safetensors"), AutoConfig.from_pretrained(folder)
    for key in [key for key in tensors if re.search(r"(_proj|\.w\d)\.weight", key)]:
        tensors |= {key: (64 * tensors[key]).to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.full((1, 1), 1 / 64)}
    save_file({key: each.clone() for key, each in tensors.items()}, folder / "model.safetensors")
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained(folder)


@pytest.fixture
def job_with(tmp_path, monkeypatch):
    # These two would last for the rest of the test process.
    monkeypatch.setattr("trainboost_streaming.patches.budget.return_freed_memory", lambda size: None)

    def make(sections):
        paths, folder = " ".join(sections), tmp_path / "model"
        sizes = {"hidden_size": 32, "intermediate_size": 64} if "prequantized" in paths else {}
        tiny_model("mixtral" if ".moe." in paths else "llama", router_aux_loss_coef=0.0, **sizes).save_pretrained(
            folder
        )
        if sizes:
            round_to_fp8(folder)
        rounding = {"auto_gptq": {"from_quantized": False, "group_size": 16}} if "auto_gptq" in paths else None
        if rounding or ("bitsandbytes" in paths and "streaming" in paths):
            loader = AccelerationFramework({"plugins": {"peft": {"quantization": rounding or {"bitsandbytes": {}}}}})
            loader.model_loader(folder).save_pretrained(folder := tmp_path / "quantised")
        adapter = ADAPTATIONS["expert LoRA"] if ".moe." in paths else lora_config
        job = TinyJob(folder, tmp_path / "ours", nested(sections), adapter, examples=16)
        # Multipack makes other batches, which add up to the same over a whole epoch.
        return job.but(gradient_accumulation_steps=16) if "multipack" in paths else job

    return make


def assert_equals_stock(job, ranks=1):
    report = assert_like_one_process(job, ranks)[0].report
    idle = {name for name, plugin in report.items() if not any(each.active for each in plugin.patches.values())}
    assert idle <= ({"DdpPlugin"} if "PipelineParallelPlugin" in report else set())  # a pipeline has no buckets


@pytest.mark.parametrize(
    "stack",
    [
        pytest.param(stack, id="+".join(stack), marks=[pytest.mark.slow] * (ranks_of(stack) > 1 or len(stack) == 2))
        for stack in (*combinations(SECTIONS, 2), *LARGER)
        if stack not in REFUSED
    ],
)
def test_a_stack_equals_stock(job_with, stack):
    assert_equals_stock(job_with(sections_of(stack)), ranks_of(stack))


def on_simulated_gpus(name):
    triton = "off" if name in NEVER_REPLAYED else "interpret"  # in float32, only our own attention can be captured
    return pytest.param(name, marks=pytest.mark.pretend_gpu(gpus=ranks_of([name]), triton=triton))


@pytest.mark.slow
@pytest.mark.parametrize("other", [*map(on_simulated_gpus, SECTIONS)])
def test_graphs_replay_or_say_why_not_and_equal_stock(job_with, other):
    # Every step takes all the rows, and so has the size that was captured.
    job = replace(job_with(GRAPHS | SECTIONS[other]), examples=8)
    job = job.but(use_cpu=False, max_steps=6, gradient_accumulation_steps=8 if other == "multipack" else 4)
    record = assert_like_one_process(job, ranks_of([other]))[0].report["CudaGraphsPlugin"].patches["cuda_graphs"]
    if other in NEVER_REPLAYED:
        assert not record.calls
        assert NEVER_REPLAYED[other] in str(record)
    else:
        assert record.calls, str(record)


@pytest.mark.parametrize("pair", REFUSED, ids="+".join)
def test_a_pair_is_refused_before_any_weights_load(pair, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ConfigurationError, match=REFUSED[pair]):
        AccelerationFramework({"plugins": nested(sections_of(pair))})


@pytest.mark.parametrize(
    ("sections", "flags", "message"),
    [
        ({"training.dataloader.multipack": {}}, "", "padding_free"),
        (SECTIONS["multipack"], "--train_sampling_strategy sequential", "Unset train_sampling_strategy"),
        (SECTIONS["NF4"], "", "Add --use_peft"),
        (SECTIONS["streaming"], "--use_peft --torch_compile", "Drop torch_compile"),
        (SECTIONS["tensor"], "", "rank"),
    ],
)
def test_flags_that_a_plugin_cant_take_are_refused_before_any_weights_load(
    tmp_path, monkeypatch, capsys, sections, flags, message
):
    from trainboost_cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(PreTrainedModel, "from_pretrained")
    tiny_model().config.save_pretrained("model")
    Path("rows.txt").write_text("a row")
    Path("accel.yaml").write_text(str({"plugins": nested(sections)}))
    assert main(f"train --model model --data rows.txt --accel accel.yaml {flags}".split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "plan"])
@pytest.mark.parametrize("family", ["mixtral", "olmo2"])
def test_lora_with_no_default_layers_is_refused_with_no_weights(tmp_path, monkeypatch, capsys, command, family):
    from trainboost_cli.main import main

    monkeypatch.chdir(tmp_path)
    tiny_model(family).config.save_pretrained("model")
    Path("rows.txt").write_text("a row")
    assert main(f"{command} --model model --use_peft {'--data rows.txt' * (command == 'train')}".split()) == 2
    assert "--lora_target_modules" in capsys.readouterr().err


@pytest.mark.parametrize("form", FMS_FORMS)
def test_a_file_for_fms_acceleration_equals_stock(job_with, form):
    assert_equals_stock(job_with(FMS_FORMS[form]))


def test_every_installed_plugin_is_in_the_walk():
    """Of those that the command offers. A new one needn't join before it does."""
    walked, offered = sections_of(SECTIONS) | GRAPHS, " ".join(requires("trainboost-cli"))
    ours = [plugin for plugin in installed_plugins() if plugin.package in offered]
    assert ours
    assert all(walked.keys() & set(plugin.configuration_paths) for plugin in ours)


def test_the_docs_show_these_stacks():
    names = list(SECTIONS)
    rows = [["", *names[:-1]], ["---"] * len(names)]
    for at, name in enumerate(names[1:], 1):
        verdicts = ["**no**" if (other, name) in REFUSED else "yes" for other in names[:at]]
        rows.append([name, *verdicts, *[""] * (len(names) - 1 - at)])
    pairs = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    larger = "; ".join(", ".join(stack[len(KERNELS) :]) for stack in LARGER)
    page = (Path(__file__).parent.parent / "docs/configuration.md").read_text()
    assert pairs in page, f"docs/configuration.md must hold:\n{pairs}"
    assert larger in " ".join(page.split())
