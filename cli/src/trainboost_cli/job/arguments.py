"""A training job: TRL's own argument classes, filled from the flags, with a precision that suits the device."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any, NoReturn, get_args, get_type_hints

from peft import PeftConfig
from transformers import PreTrainedConfig, TrainingArguments
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, TrlParser, get_peft_config
from trl.scripts.utils import DatasetConfig

from trainboost import ConfigurationError
from trainboost_cli.job.adapter import is_adapter, open_adapter
from trainboost_cli.job.idle_flags import OFF, SWITCHES, find_idle_flags, tuned_by
from trainboost_cli.job.key_names import ALIASES, unknown_keys_error
from trainboost_cli.job.template_files import find_template
from trainboost_cli.job.yaml_values import listed, typed
from trainboost_cli.machine import default_dtype, pick_device
from trainboost_cli.methods import DEFAULT, load_method
from trainboost_cli.methods.method import Method, OtherModel
from trainboost_cli.methods.toolbox import Toolbox, load_toolbox
from trainboost_cli.terminal import show_library_bars
from trainboost_kit.compat.bitsandbytes import import_ahead_of_peft
from trainboost_kit.compat.trainer import use_one_gpu
from trainboost_kit.contracts.capabilities import Workload
from trainboost_kit.data.examples import Reader
from trainboost_kit.data.fields import DATA_RULES
from trainboost_kit.data.tasks import COLUMN_FLAGS
from trainboost_kit.host.commands import check_repeats
from trainboost_kit.models.saved import SavedModel

_OWN_KEYS = (
    *("accel", "eval_data", "eval_fraction", "sample_prompt", "allocator"),
    *("memory_budget", "activation_budget", "overwrite", "add_tokens", "verbose", "image_column", "fetch_images"),
    *("accept_data_loss", "metric", "early_stopping_patience", "data_weights", "split_seed", "no_turn_trees"),
)
_DATA_KEYS = (*COLUMN_FLAGS.values(), "data_encoding", "documents")
# For these, an unset flag must differ from an explicit default: a checkpoint or an adapter has values of its own.
OPTIMIZER_KEYS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_UNSET_KEYS = (*OPTIMIZER_KEYS, "lora_r", "lora_alpha", "lora_dropout")
# Unless they are given, these follow from the model and the rows. Each has a default that no user would give.
_LEFT_TO_DATA = {"max_length": 0, "packing_strategy": None}
_IDLE = "idle flags"  # among the values, what `make_job` refuses

# Overrides for the trial runs of `verify` and `bench`.
LEAVE_NO_TRACE: dict[str, Any] = {
    "save_strategy": "no",
    "eval_strategy": "no",
    "eval_on_start": False,
    "do_eval": False,
    "eval_data": None,
    "eval_fraction": 0,
    "load_best_model_at_end": False,
    "metric": None,
    "early_stopping_patience": None,
    "push_to_hub": False,
    "report_to": "none",
    "disable_tqdm": True,
}


@dataclasses.dataclass
class Job:
    script: ScriptArguments
    args: TrainingArguments
    model: ModelConfig
    mixture: DatasetMixtureConfig
    method: Method
    reader: Reader
    accel: str | dict[str, Any] | None = None
    data: list[str] = dataclasses.field(default_factory=list)
    """What `--data` names. `script.dataset_name` has it too, if it is one source."""
    data_weights: list[float] | None = None
    eval_data: list[str] = dataclasses.field(default_factory=list)
    split_seed: int | None = None
    eval_fraction: float | None = None
    sample_prompt: str | None = None
    allocator: str | None = None
    memory_budget: str | None = None
    activation_budget: str | None = None
    overwrite: bool = False
    add_tokens: list[str] | None = None
    verbose: bool = False
    image_column: str | None = None
    fetch_images: bool = False
    accept_data_loss: bool = False
    no_turn_trees: bool = False
    metric: list[str] = dataclasses.field(default_factory=list)
    """What the held-out rows are scored by, before and after, as in `evaluate`."""
    early_stopping_patience: int | None = None
    """The run ends after this many evaluations in a row that are no better than the best."""
    data_rules: int = DATA_RULES
    """1 for a run that trainboost 0.2 began, which resumes with that release's rows, tokens and defaults."""
    left_to_data: Collection[str] = ()
    """The settings that are chosen once the model's config and the rows are read."""
    asked_precision: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The flags that bear on the precision, as given. On a CPU, `settle_precision` decides what they leave open."""
    config: PreTrainedConfig | None = None
    """The model's, once the rows are read."""
    positions: int | None = None
    """The most tokens in a row, if the model or a teacher can't run more."""
    footprint: Any = None
    """What `footprint_of` made."""
    has_pictures: bool = False
    """Whether a row has one, once the data is read."""
    longest_row: int | None = None
    """In tokens, once a run has summed up its data."""
    adapter: SavedModel | None = None
    """The one that is trained further. `model` then names its base."""
    trained_tokens: dict[str, list[int]] | None = None
    """The rows that an adapter trains in each of the model's ends, once the tokenizer is read."""
    device_map: Any = None
    """Where the weights go, once `choose_devices` has decided."""
    head_modules: Sequence[str] = ()
    """Those of a classifier, which train whole beside an adapter. `read_config` finds them."""
    known_labels: Sequence[str] = ()
    """Those of a model that is a classifier already."""
    other_models: Mapping[str | None, OtherModel] = dataclasses.field(default_factory=dict)

    @property
    def toolbox(self) -> Toolbox | None:
        return getattr(self.method, "toolbox", None)

    @property
    def workloads(self) -> frozenset[Workload]:
        return self.method.workloads | ({Workload.OTHER_MODELS} if self.other_models else set())

    @property
    def data_names(self) -> dict[str, list[str]]:
        """The files, folders and hub names that it reads, by the flag that names them."""
        entries = [each.path for each in self.mixture.datasets]
        return {"--data": self.data, "`datasets`": entries, "--eval_data": self.eval_data}

    @property
    def is_evaluated(self) -> bool:
        return bool(self.eval_data or self.eval_fraction or self.args.eval_strategy != "no")

    @property
    def limits_loss(self) -> bool:
        """Whether it stops if too much of a source is left out."""
        return self.data_rules > 1 and not self.accept_data_loss

    @property
    def splits_text(self) -> bool:
        """Whether packing goes on with long plain text in the next block."""
        return "packing_strategy" in self.left_to_data and self.args.packing

    @property
    def model_name(self) -> str:
        """What `--model` named: the adapter that is trained further, or else the model."""
        return self.adapter.name if self.adapter else self.model.model_name_or_path

    def peft_config(self) -> PeftConfig | None:
        """A new one each time, since PEFT changes it."""
        if self.adapter:
            config = deepcopy(self.adapter.adapter)
            config.inference_mode, config.base_model_name_or_path = False, None
            return config
        config = get_peft_config(self.model)
        if config and self.trained_tokens:
            config.trainable_token_indices = deepcopy(self.trained_tokens)
        if config and self.head_modules:  # whatever --lora_task_type says: a new head that stays frozen is useless
            config.task_type = "SEQ_CLS"
            config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *self.head_modules]))
        return config


class _TrlParser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigurationError(f"{message}.")


def _trl_classes(method: Method) -> tuple[type, ...]:
    return method.script_class, method.config_class, ModelConfig, DatasetMixtureConfig


def trl_parser(method: str = DEFAULT) -> TrlParser:
    parser = _TrlParser(_trl_classes(load_method(method)), prog=method, usage="", allow_abbrev=False, add_help=False)
    if all(action.dest != "chat_template_path" for action in parser._actions):
        about = "a .jinja file, or the name of one of TRL's templates, such as qwen3"
        parser.add_argument("--chat_template_path", "--chat-template-path", help=about)
    parser.set_defaults(dtype=None, dataset_text_field=None, **dict.fromkeys(_UNSET_KEYS))
    for action in parser._actions:
        if action.dest == "bf16":  # TRL refuses it bare, unlike `--fp16`
            action.nargs, action.const = "?", True
        action.default = _LEFT_TO_DATA.get(action.dest, action.default)
    return parser


_default_parser = cache(trl_parser)  # for callers that don't change it


def read_values(settings: Mapping[str, Any], trl_flags: list[str]) -> dict[str, Any]:
    """Every setting of the job, by TRL's name for it. Flags win over `settings`."""
    method = load_method(settings.get("method", DEFAULT))
    parser = trl_parser(method.name)
    defaults = vars(parser.parse_args([]))
    known = [*defaults, *_OWN_KEYS, *_DATA_KEYS, "method"]
    if unknown := [key for key in settings if key not in known]:
        raise unknown_keys_error("in the --config file", unknown, [*known, *ALIASES])
    hints = {name: hint for kind in _trl_classes(method) for name, hint in get_type_hints(kind).items()}
    may_be_boolean = [name for name, hint in hints.items() if bool in get_args(hint)]
    parser.set_defaults(**typed(settings, parser, may_be_boolean))
    namespace, rest = parser.parse_known_args(trl_flags)
    if rest:
        flags = [each.split("=")[0] for each in rest if each.startswith("--")] or rest[:1]
        raise unknown_keys_error("among the flags", flags, [*known, "model", "data", "output"])
    values = vars(namespace) | {"method": method.name}
    values["use_peft"] = values["use_peft"] or is_adapter(values["model_name_or_path"])
    changed = [name for name, default in defaults.items() if values[name] != default]
    idle = find_idle_flags(values, check_repeats(parser, trl_flags), settings.keys(), changed)
    return values | ({_IDLE: idle} if idle else {})


def changed_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user changed, as YAML values."""
    defaults = vars(_default_parser(values["method"]).parse_args([])) | {"method": DEFAULT}
    changed = [name for name, value in values.items() if value != defaults.get(name) and name != _IDLE]
    changed += [switch for switch in SWITCHES if tuned_by(switch, changed) and values[switch] in OFF]
    return {name: getattr(values[name], "value", values[name]) for name in changed}


def make_job(values: Mapping[str, Any], /, data_rules: int = DATA_RULES, **overrides: Any) -> Job:
    values = {**values, **overrides}
    method = load_method(values["method"])
    if data_rules > 1 and _IDLE in values:
        raise ConfigurationError(values[_IDLE])
    unset = [name for name, default in _LEFT_TO_DATA.items() if name in values and values[name] == default]
    values = {name: value for name, value in values.items() if name not in unset}
    if values.get("add_tokens") and not method.is_supervised:
        raise ConfigurationError("New tokens are learned in supervised tuning. Give --add_tokens to `trainboost sft`.")
    if values.get("activation_budget"):
        switches = [values.get(f"{kind}_checkpointing") for kind in ("activation", "gradient")]
        if False in switches or values.get("accel") == "none":
            rival = "--activation_checkpointing false" if False in switches else "--accel none"
            raise ConfigurationError(
                f"--activation_budget recomputes what doesn't fit, which {rival} forbids. Drop one."
            )
        values["activation_checkpointing"] = True in switches
    reader, adapter = Reader.from_flags(values, method.task), open_adapter(values)
    if adapter:
        values |= {"model_name_or_path": adapter.base, "model_revision": adapter.revision}
    _check_mixture(values.get("datasets") or [])
    show_library_bars(bool(values.get("verbose")))
    if values["use_peft"]:
        import_ahead_of_peft()
    values = {name: value for name, value in values.items() if value is not None or name not in _UNSET_KEYS}
    values["datasets"] = list(values["datasets"] or ())  # TRL changes the list
    asked_precision = {name: values[name] for name in ("dtype", "bf16", "fp16", "use_peft")}
    values |= {**_device_settings(values), "dataset_text_field": "text"}  # the reader gives it that name
    if values.get("early_stopping_patience"):  # which sets it, once it has made the strategies match
        values["load_best_model_at_end"] = False
    data = listed(values["dataset_name"])
    values |= {"dataset_name": data[0] if len(data) == 1 else None, "eval_data": listed(values.get("eval_data"))}
    script, args, model, mixture = _default_parser(method.name).parse_dict(values, allow_extra_keys=True)
    args.chat_template_path = find_template(values["chat_template_path"], hasattr(args, "chat_template_path"))
    if toolbox := load_toolbox(values.get("tools"), values.get("environment"), values.get("tool_timeout")):
        method = type(method)(toolbox)  # type: ignore[call-arg]
    own = {key: values[key] for key in _OWN_KEYS if values.get(key) is not None}
    job = Job(script, args, model, mixture, method, reader, data=data, **own)
    job.adapter, job.data_rules, reader.rules = adapter, data_rules, data_rules
    job.left_to_data, job.asked_precision = unset if data_rules > 1 else (), asked_precision
    use_one_gpu(job.args)
    return job


def _check_mixture(entries: Any) -> None:
    known = [field.name for field in dataclasses.fields(DatasetConfig)]
    for entry in (each for each in entries if not isinstance(each, DatasetConfig)):
        if not (isinstance(entry, dict) and entry.get("path")):
            raise ConfigurationError("Each entry of `datasets` needs a path, as in `- path: rows.jsonl`.")
        for key in entry.keys() - known:
            raise ConfigurationError(f"An entry of `datasets` has the key '{key}'. It takes {', '.join(known)}.")


def _device_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults for what the user didn't set. TRL's own defaults, float32 weights under bf16 autocast, fail on a CPU."""
    if not is_on_cpu(values):
        return precision(values, default_dtype(pick_device()))
    chosen = cpu_precision(values, default_dtype("cpu", in_torch=True))
    return chosen | {"use_cpu": True, "dataloader_pin_memory": False}


def is_on_cpu(values: Mapping[str, Any]) -> bool:
    return values["use_cpu"] or pick_device() == "cpu"


def cpu_precision(values: Mapping[str, Any], narrow: str) -> dict[str, Any]:
    """On a CPU, to ask for another dtype is also to turn bf16 autocast off."""
    asks_for_another = values["dtype"] in ("float32", "float16") or values["fp16"] or values["bf16"] is False
    return precision(values, "float32" if asks_for_another else narrow)


def precision(values: Mapping[str, Any], narrow: str) -> dict[str, Any]:
    """The weights' dtype and autocast flags. `narrow` is the dtype that the device is fastest in."""
    bf16, fp16 = values["bf16"], values["fp16"]
    if bf16 is None and not fp16:
        bf16 = narrow == "bfloat16" and values["dtype"] != "float16"
        # The loss scaler refuses to train 16-bit weights.
        can_scale = values["dtype"] in (None, "float32") or (values["use_peft"] and values["dtype"] != "bfloat16")
        fp16 = narrow != "float32" and not bf16 and can_scale
    if values["dtype"] == "float16" and not values["use_peft"]:
        raise ConfigurationError("Small updates vanish in float16 weights. Use --fp16 without --dtype, or --use_peft.")
    # Frozen weights may be narrow. Trained ones stay in float32, or small updates would round away.
    frozen_dtype = "float32" if narrow == "float32" or not (bf16 or fp16) else "bfloat16" if bf16 else "float16"
    dtype = values["dtype"] or (frozen_dtype if values["use_peft"] else "float32")
    return {"dtype": dtype, "bf16": bool(bf16), "fp16": fp16}
