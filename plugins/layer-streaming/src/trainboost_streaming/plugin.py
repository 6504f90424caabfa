"""Options and hooks."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary

from pydantic import NonNegativeInt, field_validator
from transformers import PreTrainedConfig, TrainerCallback, TrainingArguments

from trainboost import AccelerationPlugin, ConfigurationError, PatchRecord, Stage
from trainboost.options import Options
from trainboost_kit.contracts.capabilities import Capability, MemoryEffect, Workload
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.host.buffers import POOL_CALLBACK
from trainboost_kit.host.memory import check_size_or_auto, parse_size
from trainboost_kit.kernels.int16 import LIBRARY
from trainboost_kit.models.files import hub_arguments
from trainboost_kit.patching.plugin import PatchingPlugin
from trainboost_streaming.patches.budget import MemoryMeter
from trainboost_streaming.patches.stream import FULL_FINE_TUNING, StreamedModel, stream_of
from trainboost_streaming.patches.weights import choose_device, open_weights

if TYPE_CHECKING:
    from peft import PeftConfig


class StreamingOptions(Options):
    memory_budget: str = "auto"
    """The most device memory to use above the idle process, such as 600MiB or 4GB. `auto` is 80% of what is free."""
    resident_layers: NonNegativeInt | Literal["auto"] = "auto"
    """How many layers stay in memory. `auto` keeps as much as the budget has room for."""

    _is_a_size = field_validator("memory_budget", mode="before")(check_size_or_auto)


class StreamingPlugin(PatchingPlugin):
    """Weights stay on disk and are read just before use, within a memory budget."""

    stage = Stage.PLACEMENT
    options_class = StreamingOptions
    library = LIBRARY
    has_triton = False
    requires_adapters = True
    provides = (Capability.STREAMED_WEIGHTS,)
    memory_effects = (MemoryEffect.WEIGHTS_ON_DISK,)
    conflicts: Mapping[str, str] = MappingProxyType(
        {
            Workload.CLASSIFICATION: "a classifier can't be streamed. Drop the memory budget, and try 4-bit weights.",
            Workload.OTHER_MODELS: "a memory budget can't hold for a teacher or a reward model too. Drop the budget.",
        }
    )

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        super().__init__(configurations)
        options = StreamingOptions.parse(configurations)
        self._limit = None if options.memory_budget == "auto" else parse_size(options.memory_budget)
        self._resident_layers = None if options.resident_layers == "auto" else options.resident_layers
        self._meter = MemoryMeter()
        self._streams: WeakKeyDictionary[StreamedModel, None] = WeakKeyDictionary()  # an ordered weak set

    def check_job(
        self, model_config: PreTrainedConfig, train_args: TrainingArguments | None, peft_config: "PeftConfig | None"
    ) -> None:
        if getattr(train_args, "world_size", 1) > 1:
            raise ConfigurationError("'layer_streaming' runs in one process. Remove it, or start only one rank.")
        if getattr(train_args, "torch_compile", False):
            raise ConfigurationError("torch.compile can't trace weights that are on disk. Drop torch_compile.")
        if getattr(train_args, "precompute_ref_log_probs", False):
            raise ConfigurationError(
                "For --precompute_ref_log_probs, TRL reads every weight whole, which a memory budget rules out. "
                "Drop that flag: the run learns the same without it."
            )

    def loader_arguments(self, model_path: str, **kwargs: Any) -> dict[str, Any]:
        self._meter.watch(choose_device(kwargs.pop("device_map", None)))
        return {**kwargs, "open_weights": partial(open_weights, str(model_path), hub_arguments(kwargs))}

    def place(self, model: Any) -> Any:
        loaded = model[0] if isinstance(model, tuple) else model  # it may come with its loading info
        self._streams[StreamedModel(loaded, self._meter, self._limit, self._resident_layers)] = None
        if getattr(loaded, "use_kernels", False):  # they were chosen before the model had its device
            loaded.set_use_kernels(True)
        return model

    def check(self, model: Model, train_args: TrainingArguments | None, modifiable_args: tuple[Any, ...]) -> None:
        if stream_of(model) not in self._streams:
            raise ConfigurationError("This model is not streamed. Load it with `framework.model_loader`.")
        has_adapters = any(each is not None for each in modifiable_args[:1]) or hasattr(causal_lm(model), "peft_config")
        if train_args is not None and not has_adapters:
            raise ConfigurationError(FULL_FINE_TUNING)
        super().check(model, train_args, modifiable_args)

    def callbacks(self, model: Model, **kwargs: Any) -> list[Any]:
        return [_ExpectTraining(), POOL_CALLBACK]

    def report(self) -> list[PatchRecord]:
        return [record for stream in self._streams for record in stream.records()]


class _ExpectTraining(TrainerCallback):
    def on_train_begin(
        self, args: TrainingArguments, *unused: Any, model: Model, optimizer: Any, train_dataloader: Any, **kwargs: Any
    ) -> None:
        data: Any = getattr(train_dataloader, "dataset", None)
        rows = length = 0
        if hasattr(data, "__len__") and "input_ids" in (getattr(data, "column_names", None) or ()):
            rows = min(args.per_device_train_batch_size, len(data))
            batches = data.with_format("arrow").select_columns("input_ids").iter(batch_size=4096)
            length = max(int(batch[0].combine_chunks().value_lengths().to_numpy().max()) for batch in batches)
        if stream := stream_of(model):
            stream.expect_training(args, optimizer, rows, length)

    def on_evaluate(self, *unused: Any, model: Model, **kwargs: Any) -> None:
        if stream := stream_of(model):
            stream.end_evaluation()


AccelerationPlugin.register_plugin(StreamingPlugin, configuration_paths=["training.layer_streaming"])
