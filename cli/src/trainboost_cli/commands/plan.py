"""`trainboost plan`."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from trainboost import AccelerationFramework, ConfigurationError, TrainboostError, read_yaml
from trainboost_cli.job.flags import PLACEMENT_KEYS, add_run_flags, job_parser, read_flags
from trainboost_cli.job.key_names import ALIASES
from trainboost_cli.terminal import printable
from trainboost_kit.contracts.capabilities import Capability, find_obstacle
from trainboost_kit.host.commands import Parser, importing
from trainboost_kit.host.files import write_atomic
from trainboost_kit.host.memory import format_size, free_memory, parse_size
from trainboost_kit.models.files import quantization_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from trainboost_cli.job.arguments import Job
    from trainboost_cli.memory.ways import Way
    from trainboost_kit.models.footprint import Step

_HEADER = "# Written by `trainboost plan`."
_PLAN_FLAGS = {"memory": None, "devices": 1, "device": None, "allow_4bit": False, "save": "plan.yaml"}
_CHOSEN_BY_A_PLAN = ("activation_checkpointing", "memory_budget", "activation_budget", "nproc")
_FLAGS_OF_WAYS = {"4-bit": "load_in_4bit", "sharded": "accel"}
_PLACING = (
    Capability.QUANTIZED_WEIGHTS,
    Capability.STREAMED_WEIGHTS,
    Capability.ACTIVATION_BUDGET,
    Capability.SEVERAL_RANKS,
)


def run(argv: list[str]) -> int:
    parser = job_parser(
        "plan", "Say whether a job fits, from the model's config alone, and write the fastest that does."
    )
    add = parser.add_argument_group("the plan").add_argument
    add("--memory", metavar="SIZE", help="of each device, such as 24GB (default: what is free here)")
    add("--devices", "--nproc", type=int, metavar="N", help="GPUs, or ranks on a CPU (default: 1)")
    add("--device", choices=["cpu", "gpu"], help="where the job will run (default: as here)")
    add("--allow_4bit", action="store_true", help="let the plan quantise the weights, which changes what is learned")
    add("--save", metavar="FILE", help="for the method's --config (default: plan.yaml)")
    add_run_flags(parser)
    settings, trl_flags = read_flags(parser, argv, needs_data=False)
    typed = vars(parser.parse_known_args(argv)[0])
    source = Path(typed["config"]) if "config" in typed else None
    if source and (header := _header_of(source)):  # an earlier plan's choices are made again
        decided = {*_CHOSEN_BY_A_PLAN, *(flag for word, flag in _FLAGS_OF_WAYS.items() if word in header)} - {*typed}
        settings = {name: value for name, value in settings.items() if name not in decided}
    if "memory_budget" in settings:
        parser.error("A plan chooses a memory budget itself, from --memory. Drop memory_budget")
    accel = settings.get("accel")
    if accel == "none" or (accel and any(map(AccelerationFramework(accel).provides, _PLACING))):
        parser.error("A plan needs plugins, and chooses those for 4 bits, budgets and ranks itself. Drop accel")
    settings.setdefault("devices", settings.pop("nproc", 1))
    # These say where the ranks run, so the plan passes them on.
    placement = {name: settings.pop(name) for name in PLACEMENT_KEYS if name in settings}
    own = {name: settings.pop(name, default) for name, default in _PLAN_FLAGS.items()}
    if own["allow_4bit"]:  # so that the flags of 4-bit loading are accepted
        settings.setdefault("load_in_4bit", False)
    environment = source and read_yaml(source).get("env")
    own["kept"] = json.loads(json.dumps(placement)) | ({"env": environment} if environment else {})
    memory, path = own["memory"] and parse_size(str(own["memory"])), Path(own["save"])
    if not isinstance(own["devices"], int) or own["devices"] < 1:
        parser.error("--devices must be at least 1")
    if path.exists() and not _header_of(path):
        raise ConfigurationError(f"{path} exists, and is not a plan. Choose another file with --save.")
    return _plan(parser, settings, trl_flags, own, memory, path)


def _header_of(path: Path) -> str:
    """The file's first line if it is a plan, or else an empty string."""
    with path.open(errors="replace") as file:
        line = file.readline(200)
    return line if line.startswith(_HEADER) else ""


def _plan(
    parser: Parser, settings: dict[str, Any], trl_flags: list[str], own: dict[str, Any], memory: int | None, path: Path
) -> int:
    with importing():
        import torch

        from trainboost_cli import machine
        from trainboost_cli.credentials import without_secrets
        from trainboost_cli.job.arguments import changed_values, cpu_precision, make_job, precision, read_values
        from trainboost_cli.job.loading import check_default_targets, read_config, read_data
        from trainboost_cli.job.precision import choose_precision, describe_precision
        from trainboost_cli.memory import fitting
        from trainboost_cli.memory.ways import PROCESS_BYTES, list_ways
        from trainboost_cli.report.summary import summarize

    values, here = read_values(settings, trl_flags), machine.pick_device()
    kind = "cpu" if values["use_cpu"] or here == "cpu" else "gpu"
    device, devices = own["device"] or kind, own["devices"]
    if not memory and device != kind:
        parser.error(f"A plan for a {device.upper()} that is elsewhere can't read its free memory. Add --memory")
    memory = memory or free_memory(torch.device("cpu" if kind == "cpu" else here)) // (devices if kind == "cpu" else 1)
    job = make_job(values, use_cpu=True, bf16=False, fp16=False, tf32=None, **_on_one_device(values, devices))
    config, summary = read_config(job), None
    if job.data or job.mixture.datasets:
        summary = summarize(job, *read_data(job, config))
        print(printable(f"Data\n{textwrap.indent(str(summary or ''), '  ')}\n"))

    def plugins() -> AccelerationFramework:
        return AccelerationFramework(job.accel) if job.accel else AccelerationFramework.from_defaults(config)

    def precision_for(job: Job) -> dict[str, Any]:
        given = {**values, "use_peft": job.model.use_peft}
        if device == "gpu":
            return precision(given, machine.default_dtype(here) if kind == "gpu" else "bfloat16")
        if kind == "gpu":
            return cpu_precision(given, "float32")
        (framework := plugins()).add_default_loader(config)
        return choose_precision(job, given, framework, config)

    def describe(job: Job) -> Way:
        way = fitting.describe_job(job, precision_for(job), config, summary, device)
        way = way.with_step(effects=plugins().memory_effects) if job.accel else way
        return way.with_step(rollouts=way.step.rollouts // devices) if "num_generations" in values else way

    with_adapter = job if job.model.use_peft else replace(job, model=replace(job.model, use_peft=True), footprint=None)
    try:
        check_default_targets(job, config, with_adapter.peft_config())
    except ConfigurationError:
        if job.model.use_peft:
            raise
        with_adapter.model.lora_target_modules = "all-linear"
    asked = describe(job)
    step, adapted = asked.step, asked if job.model.use_peft else describe(with_adapter)
    if step.packed_bits and not job.model.use_peft:
        raise ConfigurationError("Quantised weights are frozen, so only adapters can train. Add --use_peft.")
    budget = None if job.activation_budget in (None, "auto") else parse_size(str(job.activation_budget))
    refusal = fitting.budget_refusal(job, plugins(), config)
    if job.activation_budget and refusal:
        raise refusal
    usable: list[Way] = []
    has_chosen = any(values[name] is not None for name in fitting.CHECKPOINTING_KEYS)
    chosen, rows = None, [("", "", "peak tensors", "needs", "")]
    for way in list_ways(asked, adapted, devices, job.model, own["allow_4bit"]):
        if way.is_budgeted and refusal:
            continue
        way = replace(way, stated_budget=budget if way.is_budgeted else None)
        if way.step.is_streamed and _refuses_to_stream(job.workloads, config):
            way = replace(way, obstacle="can't serve this job")
        is_overruled = has_chosen and (way.is_budgeted or way.step.checkpointing != job.args.activation_checkpointing)
        rule = "--activation_checkpointing" if is_overruled else ""
        if job.activation_budget:
            rule = "" if way.is_budgeted or way.step.is_streamed else "--activation_budget"
        obstacle = way.obstacle or (rule and f"goes against {rule}")
        verdict = "too large" if not way.fits(memory) else f"fits, but {obstacle}" if obstacle else "fits"
        chosen = chosen or (way if verdict == "fits" else None)
        usable += [] if obstacle else [way]
        peak, need = (f"{size / 1e9:.2f} GB" for size in way.with_spare_memory(memory))
        rows.append((">" if way is chosen else "", way.name, peak, need, verdict))
    where = f"each of {devices} {device.upper()}s" if devices > 1 else f"1 {device.upper()}"
    print(
        f"{'LoRA on' if job.model.use_peft else 'Full fine-tuning of'} {job.model.model_name_or_path}, "
        f"{step.rows} x {step.length:,} tokens on {where} with {memory / 1e9:.1f} GB, "
        f"in {describe_precision(precision_for(job))}.\n{_also_counted(asked)}"
        "Memory is computed, for one device. The fastest way comes first.\n"
    )
    print("\n".join(f"{row[0]:2}{row[1]:33}{row[2]:>12}{row[3]:>12}  {row[4]}".rstrip() for row in rows), end="\n\n")
    _say_longest(usable, memory, config)
    if chosen is None:
        hint = ", or follow a hint above" if any("fits, but" in row[4] for row in rows) else ""
        least = min((way.estimate.least for way in usable if way.stated_budget), default=0)
        if budget and least > budget:
            hint += f". The least --activation_budget that works is {format_size(least)}"
        cure = f"Use {smaller}, or lower" if (smaller := fitting.smallest_microbatches(job)) else "Lower"
        print(f"Nothing fits as asked. {cure} --max_length{hint}.")
        return 1
    short = {name: alias for alias, name in ALIASES.items() if alias in ("model", "data", "output")}
    given = {short.get(name, name): value for name, value in changed_values(values).items()} | own["kept"]
    flags = without_secrets(given) | _flags(chosen.step, step, plugins(), memory - PROCESS_BYTES)
    _say_spare_use(chosen, memory)
    if chosen.is_budgeted:
        flags["activation_budget"] = format_size(chosen.budget(memory))
        del flags["activation_checkpointing"]
        print(f"In the largest batch, {chosen.estimate.describe(chosen.budget(memory))}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, f"{_HEADER} It chose: {chosen.name}.\n{yaml.safe_dump(flags, sort_keys=False)}")
    command = given.get("method", "train")
    data = "" if summary else " --data FILE"
    if not summary and "max_length" in job.left_to_data and not getattr(job.args, "packing", False):
        print(f"That is for rows of up to {step.length:,} tokens. If yours are longer, plan with --data.")
    print(f"Chose {chosen.name}{chosen.describe_offloading(memory)}. Train: trainboost {command} --config {path}{data}")
    return 0


def _on_one_device(values: dict[str, Any], devices: int) -> dict[str, Any]:
    """TRL checks the size of a generation against the ranks that are running, and a plan runs in one process."""
    if devices == 1 or "num_generations" not in values:
        return {}
    batch, total = values["per_device_train_batch_size"], values["generation_batch_size"]
    total = total or batch * devices * (values["steps_per_generation"] or values["gradient_accumulation_steps"])
    if total % (batch * devices) or total % values["num_generations"]:
        raise ConfigurationError(
            f"A generation of {total} completions doesn't divide into groups of {values['num_generations']}, and "
            f"into batches of {batch} on {devices} devices. Change --num_generations or the batch."
        )
    return {"generation_batch_size": total, "steps_per_generation": None}


def _also_counted(way: Way) -> str:
    """A line on what the job holds beside the model and its batch."""
    step, where = way.step, "" if way.step.is_on_cpu else ", which are in host memory"
    parts = {
        "a frozen copy of what trains": step.copies_trained,
        f"{step.other_models / 1e9:.2f} GB of other models": step.other_models,
        f"the cache of {step.rollouts} completions": step.rollouts,
        f"{format_size(way.picture_bytes)} of decoded pictures{where}": way.picture_bytes,
    }
    found = [part for part, is_held in parts.items() if is_held]
    return f"It also counts {', and '.join(found)}.\n" if found else ""


def _refuses_to_stream(workloads: Collection[str], config: PreTrainedConfig) -> bool:
    if quantization_of(config).get("quant_method") not in (None, "gptq", "bitsandbytes"):
        return True
    if not workloads:
        return False
    framework = AccelerationFramework.from_defaults(config)
    try:
        framework.enable(Capability.STREAMED_WEIGHTS)
    except TrainboostError:  # its plugin is not installed, which training will say
        return False
    return find_obstacle(workloads, framework.active_plugins.values()) is not None


def _say_longest(ways: list[Way], memory: int, config: PreTrainedConfig) -> None:
    length, way = max(((way.longest(memory), way) for way in ways), key=lambda each: each[0], default=(0, None))
    if way and length:
        limit = getattr(config.get_text_config(), "max_position_embeddings", None) or length
        beyond = f" The model itself was made for {limit:,}." if limit < length else ""
        how = f"{way.name}{way.with_step(length=length).describe_offloading(memory)}"
        print(f"The longest context that fits is {length:,} tokens, at a batch of {way.step.rows} ({how}).{beyond}")


def _say_spare_use(way: Way, memory: int) -> None:
    merged, cap = way.merged(memory), way.cap(memory)
    if cap:
        print(f"A step's microbatches are merged into passes of up to {cap:,} tokens.")
    if pool := merged.graph_pool(memory):
        print(f"CUDA graphs hold up to {pool / 1e9:.2f} GB.")
    if pool or merged is not way:
        print(
            f"The figures count that, but it uses only spare memory: the job fits in {way.need(memory) / 1e9:.2f} GB."
        )


def _flags(chosen: Step, asked: Step, framework: AccelerationFramework, room: int) -> dict[str, Any]:
    flags: dict[str, Any] = {"activation_checkpointing": chosen.checkpointing}
    if chosen.packed_bits and not asked.packed_bits:
        flags["load_in_4bit"] = True
    if chosen.is_streamed:
        return flags | {"memory_budget": format_size(room)}
    if (ranks := max(chosen.shards, chosen.replicas)) > 1:
        flags["nproc"] = ranks
    if chosen.shards > 1:
        framework.enable(Capability.SHARDED_WEIGHTS)
        flags["accel"] = framework.configuration()
    return flags
