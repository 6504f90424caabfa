"""Opens a saved model, or an adapter on the base that it was trained on. Every command opens adapters here."""

from copy import copy, deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from safetensors.torch import load_file
from transformers import (
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from trainboost import AccelerationFramework
from trainboost.errors import ConfigurationError
from trainboost_kit.compat.bitsandbytes import import_ahead_of_peft
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.contracts.frozen import unpack_ends
from trainboost_kit.host.progress import phase
from trainboost_kit.kernels.upcast import upcast, upcastable
from trainboost_kit.models import adapters, towers
from trainboost_kit.models.adapter_base import FILE_NAME, AdapterBase
from trainboost_kit.models.classifiers import (
    as_classifier,
    expecting_new_head,
    head_modules,
    is_classifier,
    labels_of,
    missing_pooler,
    unnamed_labels,
)
from trainboost_kit.models.files import (
    PROCESSOR_FILES,
    find_file,
    is_dequantizable,
    is_gguf,
    quantization_of,
    read_config,
    read_tokenizer,
    require_all_weights,
    without_hub_kernels,
)
from trainboost_kit.models.fingerprint import Fingerprint
from trainboost_kit.models.generation import read_generation_config, stop_tokens
from trainboost_kit.models.loading import load_model, skeleton
from trainboost_kit.models.templates import accept_plain_text
from trainboost_kit.models.training_record import TrainingRecord
from trainboost_kit.models.weights_files import read_entries


class SavedModel:
    """A model or an adapter, by folder or hub name. `base` overrides where an adapter's base is.

    Unless `as_is`, the base is quantised as in training, and refused if it has changed. `revision` is for a full model.
    """

    def __init__(
        self,
        name: str,
        trust_remote_code: bool = False,
        base: str | None = None,
        as_is: bool = False,
        revision: str | None = None,
    ) -> None:
        self.name, self.base, self._as_is, self._own_revision = name, name, as_is, revision
        self.adapter: Any = None
        self.record: AdapterBase | None = None
        self._source: dict[str, Any] = {"trust_remote_code": trust_remote_code, "revision": revision}
        self.shapes: adapters.Shapes = {}
        self.whole: PreTrainedModel | None = None
        """The vision-language model, if `load` returned only the language model inside it."""
        self.training = TrainingRecord.of(name, revision=revision)
        if self._find("adapter_config.json"):
            from peft import PeftConfig

            if revision not in (None, "main") and not Path(name).exists():
                raise ConfigurationError(f"A revision can't go with the adapter {name}. Download that revision first.")
            if not (weights := self._find("adapter_model.safetensors")):
                raise ConfigurationError(f"{name} has no adapter_model.safetensors. Only safetensors files are read.")
            self.adapter, self.shapes = PeftConfig.from_pretrained(name), adapters.read_shapes(weights)
            adapters.check_initialization(name, self.adapter)
            self.record = AdapterBase.read(path) if not as_is and (path := self._find(FILE_NAME)) else None
            self.base = base or self.adapter.base_model_name_or_path
            self._source["revision"] = None if base else self.adapter.revision or (self.record and self.record.revision)
            if Path(str(self.base)).exists():  # before any weights load; a hub's files are here only after that
                self._check_fingerprint()
            elif Path(str(self.base)).is_absolute():
                raise ConfigurationError(
                    f"{self.base}, the base of {name}, doesn't exist. If it has moved, add --base, or for training "
                    "correct base_model_name_or_path in adapter_config.json."
                )

    @property
    def revision(self) -> str | None:
        """The base's revision."""
        return self._source.get("revision")

    @property
    def has_tokenizer(self) -> bool:
        return not self.adapter or self._find("tokenizer_config.json") is not None

    @property
    def config_changes(self) -> dict[str, Any]:
        """What an adapter's run set in the base's config. A full model's own config has those already."""
        return deepcopy(self.training.config_changes) if self.adapter else {}

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The base's config, with the changes and the labels that the adapter needs."""
        config = read_config(self.base, **self._source, **self.config_changes)
        if is_gguf(self.base):
            config.update(self.config_changes)
        if not self.adapter or self.adapter.task_type != "SEQ_CLS":
            return config
        count = adapters.count_scores(self.shapes)
        own = labels_of(config) if config.num_labels == count else unnamed_labels(count)
        return as_classifier(config, self.training.labels or own)

    @property
    def is_classifier(self) -> bool:
        """Also true of a reward model, which has one score."""
        return is_classifier(self.config)

    @property
    def is_packed(self) -> bool:
        """Whether the base's weights are quantised to under 16 bits, in its files or as it opens."""
        stated = quantization_of(self.config)
        return bool(self.record and self.record.sections) or (bool(stated) and stated.get("bits") not in (16, 32))

    @cached_property
    def as_saved(self) -> bool:
        """Whether the base opens in the class that its checkpoint names, and not as a language model alone."""
        return adapters.needs_saved_class(self.config, self.shapes, self._source["trust_remote_code"])

    @property
    def is_detachable(self) -> bool:
        """Whether the base opens as it would without the adapter, and PEFT's `unload` leaves it as it was."""
        if not (adapter := self.adapter):
            return True
        if (
            adapter.peft_type != "LORA"
            or adapter.bias != "none"
            or adapter.modules_to_save
            or adapter.layer_replication
        ):
            return False
        is_changed = self.training.vocabulary or self.config_changes or adapters.rewrites_base(adapter)
        has_other_tensors = any("lora_" not in name for name in self.shapes)
        is_dequantized = not self.record and is_dequantizable(self.config)
        return not (is_changed or has_other_tensors or is_dequantized or adapters.changes_embeddings_or_head(adapter))

    def without_adapter(self) -> Self:
        """An adapter's base, which opens in the same class and is quantised in the same way."""
        as_saved, base = self.as_saved, copy(self)
        base.name, base.adapter, base.shapes, base._own_revision = self.base, None, {}, self.revision
        base.training, base.as_saved = TrainingRecord.of(self.base, revision=self.revision), as_saved
        del base.config
        return base

    @phase("Loading the model")
    def load(
        self, memory_budget: str | None = None, with_tower: bool = False, keep_narrow: bool = False, **options: Any
    ) -> tuple[Any, Any]:
        """The model and its tokenizer. Takes what `from_pretrained` takes.

        With a `memory_budget`, the weights are streamed. `with_tower` also loads a vision tower that the adapter was
        trained without, and sets `whole`. With `keep_narrow`, for inference in float32 on a CPU, 16-bit
        matrices keep their size.
        """
        if self.adapter:
            import_ahead_of_peft()
        framework = AccelerationFramework.from_defaults(self.config)
        self.add_loader(framework)
        if memory_budget is not None:
            self.refuse_to_stream()
            framework.enable(Capability.STREAMED_WEIGHTS, memory_budget=memory_budget)
        load = framework.model_loader if framework.requires_custom_loading else load_model
        wanted = options.pop("dtype", "auto")
        # The dtype that weights are read in decides how they round, so it is training's, and the cast comes later.
        dtype = self.record.dtype if self.record else "float32" if adapters.rewrites_base(self.adapter) else wanted
        with_tower = with_tower and not self.as_saved and towers.has_separate_tower(self.config)
        options = without_hub_kernels(options) | self._source
        options |= {"as_saved": True} if self.as_saved or with_tower else {}
        options |= {"config": deepcopy(self.config)} if self.is_classifier or self.config_changes else {}
        if with_tower and self.record and "bitsandbytes" in self.record.sections and not quantization_of(self.config):
            dense = towers.layers_outside_decoder(self.config)  # training never rounded them
            options["quantization_config"] = {"load_in_4bit": True, "llm_int8_skip_modules": dense}
        keep_narrow &= not (framework.requires_custom_loading or quantization_of(self.config))
        if keep_narrow and dtype == "float32":
            options["open_weights"] = partial(self._open_narrow, self.as_saved or with_tower)
        with expecting_new_head(self.is_classifier):
            model, info = load(self.base, use_safetensors=True, dtype=dtype, output_loading_info=True, **options)
        trained = [name for name in missing_pooler(model, info) if any(key.startswith(name) for key in self.shapes)]
        require_all_weights(self.base, info, [*head_modules(model), *trained] if self.adapter else ())
        if self.adapter and not self.record and is_dequantizable(self.config) and framework.requires_custom_loading:
            model = model.dequantize(model.dtype)  # as it was trained
        tokenizer = self.load_tokenizer()
        if self.is_classifier and self.adapter and tokenizer.pad_token:  # by it, the model finds each row's end
            model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        if self.adapter:
            if with_tower:
                self.whole, model = model, towers.language_model_of(model)
            self.prepare_base(model, tokenizer)
        if self.record and wanted not in ("auto", dtype):
            wanted = getattr(torch, wanted) if isinstance(wanted, str) else wanted
            cast_weights(self.whole or model, wanted, keep_narrow)
        return self.adapt(model) if self.adapter else model.eval(), tokenizer

    def _open_narrow(self, as_saved: bool, filename: str | None) -> dict[str, torch.Tensor]:
        def ending(key: str) -> tuple[str, ...]:
            return tuple(key.split(".")[-3:])  # a checkpoint's names may begin otherwise

        narrow = set(map(ending, upcastable(skeleton(self.config, self._source["trust_remote_code"], as_saved))))
        entries = read_entries(self.base, filename, {"revision": self.revision})
        files = {path: load_file(path) for path in {entry.span.file.path for entry in entries.values()}}
        tensors = {key: files[entry.span.file.path][key] for key, entry in entries.items()}
        return {key: upcast(each) if ending(key) in narrow else each for key, each in tensors.items()}

    def adapt(self, base: PreTrainedModel) -> Any:
        """Put the adapter on a base that `prepare_base` has checked."""
        from peft import get_peft_model

        config = deepcopy(self.adapter)
        config.inference_mode, config.base_model_name_or_path = True, None  # PEFT would warn of a moved base
        adapters.load_tensors(model := get_peft_model(base, config), self.name)
        model.eval()
        if (sample := self.training.logits) and not (self.training.base or self._as_is):  # no fingerprint to check

            def forward(tokens: torch.Tensor) -> torch.Tensor:
                return base(input_ids=tokens.to(base.device), use_cache=False).logits

            if sample.difference(model, forward, base.dtype == torch.float32) == "base":
                self.refuse_base("its logits differ")
        return model

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        return accept_plain_text(self._read(read_tokenizer, is_own=self.has_tokenizer))

    def load_processor(self) -> Any:
        """The processor of a vision-language model."""
        return self._read(AutoProcessor.from_pretrained, is_own=any(map(self._find, PROCESSOR_FILES)))

    def _read(self, read: Any, is_own: bool) -> Any:
        if self.adapter and is_own:
            return read(self.name, trust_remote_code=self._source["trust_remote_code"])
        return read(self.base, **self._source)

    def add_loader(self, framework: AccelerationFramework) -> None:
        """Switch on the plugin that quantises the base as it was in training."""
        for name, options in (self.record.sections if self.record else {}).items():
            framework.set_options(f"peft.quantization.{name}", **options)

    def prepare_base(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        """Check a loaded base, and give it the vocabulary and the stop tokens that the adapter was trained with."""
        if not Path(self.base).exists():
            self._check_fingerprint()
        if self.record and not self.record.describes(model):
            self.refuse_base(f"they round differently; that run had --dtype {self.record.dtype}")
        if adapters.changes_embeddings_or_head(self.adapter):
            unpack_ends(model)
        if (rows := self._vocabulary(model)) != len(model.get_input_embeddings().weight):
            adapters.resize_vocabulary(model, rows)
        if self.is_classifier:
            return
        own = read_generation_config(self.name) if self._find("generation_config.json") else None
        model.generation_config = own or model.generation_config
        model.generation_config.eos_token_id = stop_tokens(model.generation_config, tokenizer) or None

    def fingerprint(self) -> Fingerprint:
        """The fingerprint of its own files: for an adapter, without its base."""
        return Fingerprint.of_adapter(self.name) if self.adapter else Fingerprint.of_model(self.name, **self._source)

    def _check_fingerprint(self) -> None:
        if self._as_is or not (recorded := self.training.base):
            return
        if difference := recorded.difference(now := Fingerprint.of_model(self.base, **self._source)):
            self.refuse_base(difference)
        if self.training.logits and recorded.is_rounded(now):
            self.training.logits.is_float32 = False

    def refuse_base(self, difference: str) -> NoReturn:
        raise ConfigurationError(
            f"Can't open {self.name}. The weights of {self.base} are not those that the adapter was trained on: "
            f"{difference}. Restore them. `generate`, `merge` and `export` also take --base with the right model, "
            "or --as_is to use this one anyway."
        )

    def refuse_to_stream(self) -> None:
        """Raise if opening the adapter would write to the base's weights."""
        if not self.adapter:
            return
        model = skeleton(self.config, self._source["trust_remote_code"], self.as_saved)
        is_resized = self._vocabulary(model) != len(model.get_input_embeddings().weight)
        if is_resized or adapters.rewrites_base(self.adapter):
            raise ConfigurationError(
                f"{self.name} changes its base's {'vocabulary' if is_resized else 'weights'}, and streamed weights "
                "stay in their files. Run `trainboost merge` first, or drop --memory_budget."
            )

    def _vocabulary(self, model: PreTrainedModel) -> int:
        return self.training.vocabulary or adapters.trained_vocabulary(model, self.shapes, self.adapter)

    def _find(self, filename: str) -> str | None:
        return find_file(self.name, filename, revision=self._own_revision)


def cast_weights(model: PreTrainedModel, dtype: torch.dtype, keep_narrow: bool = False) -> None:
    """Cast the parameters but not the buffers, since rotary frequencies must not be rounded."""
    if keep_narrow:
        wide = {each: torch.nn.Parameter(upcast(each.data), False) for each in upcastable(model).values()}
        for module in model.modules():
            module._parameters.update({name: wide[each] for name, each in module._parameters.items() if each in wide})
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    torch.nn.Module.to(model, dtype)
    for module, kept in buffers:
        module._buffers.update(kept)
