"""Opens a saved model, or an adapter on the base that it was trained on."""

from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from trainboost import AccelerationFramework
from trainboost.errors import ConfigurationError
from trainboost_kit.contracts.capabilities import Capability
from trainboost_kit.models.adapter_base import FILE_NAME, AdapterBase
from trainboost_kit.models.files import find_file, without_hub_kernels
from trainboost_kit.models.loading import load_model


class SavedModel:
    """A folder or hub name. `base` overrides where an adapter's base is, and `as_is` ignores how it was quantised."""

    def __init__(
        self, name: str, trust_remote_code: bool = False, base: str | None = None, as_is: bool = False
    ) -> None:
        self.name, self.base, self.base_differs = name, name, False
        self.adapter: Any = None
        self.record: AdapterBase | None = None
        self._source: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        if self._find("adapter_config.json"):
            from peft import PeftConfig

            if not self._find("adapter_model.safetensors"):
                raise ConfigurationError(f"{name} has no adapter_model.safetensors. Only safetensors files are read.")
            self.adapter = PeftConfig.from_pretrained(name)
            self.record = AdapterBase.read(path) if not as_is and (path := self._find(FILE_NAME)) else None
            self.base = base or self.adapter.base_model_name_or_path
            self._source["revision"] = None if base else self.adapter.revision or (self.record and self.record.revision)

    def load(self, memory_budget: str | None = None, **options: Any) -> tuple[Any, Any]:
        """The model and its tokenizer. Takes what `from_pretrained` takes, and sets `config` and `base_differs`.

        With a `memory_budget`, the weights are streamed.
        """
        self.config = AutoConfig.from_pretrained(self.base, **self._source)
        if self.record:
            framework = AccelerationFramework({"plugins": {"peft": {"quantization": self.record.sections}}})
        else:
            framework = AccelerationFramework.from_defaults(self.config)
        if memory_budget is not None:
            framework.enable(Capability.STREAMED_WEIGHTS, memory_budget=memory_budget)
        load = framework.model_loader if framework.requires_custom_loading else load_model
        wanted = options.pop("dtype", "auto")
        # The dtype that weights are read in decides how they round, so it is training's, and the cast comes later.
        dtype = self.record.dtype if self.record else wanted
        model = load(self.base, use_safetensors=True, dtype=dtype, **self._source, **without_hub_kernels(options))
        self.base_differs = self.record is not None and not self.record.describes(model)
        if wanted not in ("auto", dtype):
            cast_weights(model, getattr(torch, wanted) if isinstance(wanted, str) else wanted)
        if self.adapter and not self._find("tokenizer_config.json"):
            tokenizer = AutoTokenizer.from_pretrained(self.base, **self._source)
        else:
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=self._source["trust_remote_code"])
        if self.adapter:
            from peft import PeftModel

            if len(tokenizer) > len(model.get_input_embeddings().weight):  # training added tokens
                model.resize_token_embeddings(len(tokenizer))
            model = PeftModel.from_pretrained(model, self.name)
        return model.eval(), tokenizer

    def _find(self, filename: str) -> str | None:
        return find_file(self.name, filename)


def cast_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Cast the parameters but not the buffers, since rotary frequencies must not be rounded."""
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    torch.nn.Module.to(model, dtype)
    for module, kept in buffers:
        module._buffers.update(kept)
