"""Opens a saved model, or an adapter on the base that it was trained on. Every command opens adapters here."""

from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from transformers import (
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from trainboost import AccelerationFramework
from trainboost.errors import ConfigurationError
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.contracts.frozen import unpack_ends
from trainboost_kit.models import adapters
from trainboost_kit.models.adapter_base import FILE_NAME, AdapterBase
from trainboost_kit.models.classifiers import (
    as_classifier,
    expecting_new_head,
    head_modules,
    is_classifier,
    labels_of,
    unnamed_labels,
)
from trainboost_kit.models.files import (
    find_file,
    is_dequantizable,
    read_config,
    read_tokenizer,
    require_whole,
    without_hub_kernels,
)
from trainboost_kit.models.generation import read_generation_config, stop_tokens
from trainboost_kit.models.loading import load_model, skeleton
from trainboost_kit.models.templates import accept_plain_text
from trainboost_kit.models.training_record import TrainingRecord

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


class SavedModel:
    """A folder or hub name. `base` overrides where an adapter's base is, and `as_is` ignores how it was quantised.

    A `revision` is that of a whole model.
    """

    def __init__(
        self,
        name: str,
        trust_remote_code: bool = False,
        base: str | None = None,
        as_is: bool = False,
        revision: str | None = None,
    ) -> None:
        self.name, self.base, self.base_differs = name, name, False
        self.adapter: Any = None
        self.record: AdapterBase | None = None
        self._source: dict[str, Any] = {"trust_remote_code": trust_remote_code, "revision": revision}
        self.shapes: adapters.Shapes = {}
        if self._find("adapter_config.json"):
            from peft import PeftConfig

            if not (weights := self._find("adapter_model.safetensors")):
                raise ConfigurationError(f"{name} has no adapter_model.safetensors. Only safetensors files are read.")
            self.adapter, self.shapes = PeftConfig.from_pretrained(name), adapters.read_shapes(weights)
            adapters.check_initialization(name, self.adapter)
            self.record = AdapterBase.read(path) if not as_is and (path := self._find(FILE_NAME)) else None
            self.base = base or self.adapter.base_model_name_or_path
            self._source["revision"] = None if base else self.adapter.revision or (self.record and self.record.revision)
        path = self._find(TrainingRecord.file_name)
        self.training = TrainingRecord.read(path) if path else TrainingRecord()

    @property
    def revision(self) -> str | None:
        """Of the base."""
        return self._source.get("revision")

    @property
    def has_tokenizer(self) -> bool:
        return not self.adapter or self._find("tokenizer_config.json") is not None

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The base's, as the adapter needs it."""
        config = read_config(self.base, **self._source)
        if not self.adapter or self.adapter.task_type != "SEQ_CLS":
            return config
        count = adapters.count_scores(self.shapes)
        own = labels_of(config) if config.num_labels == count else unnamed_labels(count)
        return as_classifier(config, self.training.labels or own)

    @property
    def is_classifier(self) -> bool:
        """Or a reward model, which has one score."""
        return is_classifier(self.config)

    @cached_property
    def as_saved(self) -> bool:
        """Whether the base opens in the class that its checkpoint names, and not as a language model alone."""
        return adapters.needs_saved_class(self.config, self.shapes, self._source["trust_remote_code"])

    def load(self, memory_budget: str | None = None, **options: Any) -> tuple[Any, Any]:
        """The model and its tokenizer. Takes what `from_pretrained` takes, and sets `base_differs`.

        With a `memory_budget`, the weights are streamed.
        """
        framework = AccelerationFramework.from_defaults(self.config)
        self.add_loader(framework)
        if memory_budget is not None:
            self.refuse_to_stream()
            framework.enable(Capability.STREAMED_WEIGHTS, memory_budget=memory_budget)
        load = framework.model_loader if framework.requires_custom_loading else load_model
        wanted = options.pop("dtype", "auto")
        # The dtype that weights are read in decides how they round, so it is training's, and the cast comes later.
        dtype = self.record.dtype if self.record else "float32" if adapters.rewrites_base(self.adapter) else wanted
        options = without_hub_kernels(options) | self._source | ({"as_saved": True} if self.as_saved else {})
        options |= {"config": deepcopy(self.config)} if self.is_classifier else {}
        with expecting_new_head(self.is_classifier):
            model, info = load(self.base, use_safetensors=True, dtype=dtype, output_loading_info=True, **options)
        require_whole(self.base, info, head_modules(model) if self.adapter else ())
        if self.adapter and not self.record and is_dequantizable(self.config) and framework.requires_custom_loading:
            model = model.dequantize(model.dtype)  # as it was trained
        tokenizer = self.load_tokenizer()
        if self.is_classifier and self.adapter and tokenizer.pad_token:  # by it, the model finds each row's end
            model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        if self.adapter:
            self.prepare_base(model, tokenizer)
        if self.record and wanted not in ("auto", dtype):
            cast_weights(model, getattr(torch, wanted) if isinstance(wanted, str) else wanted)
        if self.adapter:
            from peft import get_peft_model

            config = deepcopy(self.adapter)
            config.inference_mode, config.base_model_name_or_path = True, None  # PEFT would warn of a moved base
            adapters.load_tensors(model := get_peft_model(model, config), self.name)
        return model.eval(), tokenizer

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        return accept_plain_text(self._read(read_tokenizer, is_own=self.has_tokenizer))

    def load_processor(self) -> Any:
        """For a model that takes pictures."""
        return self._read(AutoProcessor.from_pretrained, is_own=any(map(self._find, PROCESSOR_FILES)))

    def _read(self, read: Any, is_own: bool) -> Any:
        if self.adapter and is_own:
            return read(self.name, trust_remote_code=self._source["trust_remote_code"])
        return read(self.base, **self._source)

    def add_loader(self, framework: AccelerationFramework) -> None:
        """Have the base quantised as it was in training."""
        for name, options in (self.record.sections if self.record else {}).items():
            framework.set_options(f"peft.quantization.{name}", **options)

    def prepare_base(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        """Give a loaded base the vocabulary and the stop tokens that the adapter was trained with."""
        self.base_differs = self.record is not None and not self.record.describes(model)
        if adapters.changes_ends(self.adapter):
            unpack_ends(model)
        if (rows := self._vocabulary(model)) != len(model.get_input_embeddings().weight):
            adapters.resize_vocabulary(model, rows)
        if self.is_classifier:
            return
        own = read_generation_config(self.name) if self._find("generation_config.json") else None
        model.generation_config = own or model.generation_config
        model.generation_config.eos_token_id = stop_tokens(model.generation_config, tokenizer) or None

    def refuse_to_stream(self) -> None:
        """Raise if opening the adapter would write to the base's weights."""
        if not self.adapter:
            return
        model = skeleton(deepcopy(self.config), self._source["trust_remote_code"], self.as_saved)
        is_resized = self._vocabulary(model) != len(model.get_input_embeddings().weight)
        if is_resized or adapters.rewrites_base(self.adapter):
            raise ConfigurationError(
                f"{self.name} changes its base's {'vocabulary' if is_resized else 'weights'}, and streamed weights "
                "stay in their files. Run `trainboost merge` first, or drop --memory_budget."
            )

    def _vocabulary(self, model: PreTrainedModel) -> int:
        return self.training.vocabulary or adapters.trained_vocabulary(model, self.shapes, self.adapter)

    def _find(self, filename: str) -> str | None:
        return find_file(self.name, filename)


def cast_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Cast the parameters but not the buffers, since rotary frequencies must not be rounded."""
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    torch.nn.Module.to(model, dtype)
    for module, kept in buffers:
        module._buffers.update(kept)
