"""The base of plugins that patch a model's modules."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from trainboost.errors import ConfigurationError
from trainboost.plugin import AccelerationPlugin
from trainboost_kit.kernels.backends import describe_backends
from trainboost_kit.kernels.chooser import forced_backend
from trainboost_kit.kernels.native import NativeLibrary

if TYPE_CHECKING:
    from transformers import TrainingArguments

    from trainboost_kit.contracts.head import Model


def not_a_text_model(model: Any) -> str | None:
    """A `reason_to_skip`, for plugins that only speed up transformers' text models."""
    from transformers import PreTrainedModel

    inner = _without_adapters(model)
    if not isinstance(inner, PreTrainedModel):
        return f"{type(inner).__name__} is not a transformers model"
    return None if inner.main_input_name == "input_ids" else f"{type(inner).__name__} doesn't read text"


def not_a_language_model(model: Any) -> str | None:
    """The same, for plugins that serve no encoder-decoder either."""
    inner = _without_adapters(model)
    is_encoder_decoder = getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
    return f"{type(inner).__name__} is an encoder-decoder" if is_encoder_decoder else not_a_text_model(model)


def _without_adapters(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class PatchingPlugin(AccelerationPlugin):
    library: ClassVar[NativeLibrary | None] = None
    has_triton: ClassVar[bool] = True
    requires_augmentation = True

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        super().__init__(configurations)
        forced_backend()  # a mistyped name fails now, before any weights load

    @classmethod
    def backends(cls) -> dict[str, str]:
        return describe_backends(cls.library, cls.has_triton)

    def check(self, model: "Model", train_args: "TrainingArguments | None", modifiable_args: tuple[Any, ...]) -> None:
        """`nn.DataParallel` replicas would all run the patches that are bound to the first GPU's modules."""
        split_across_devices = len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1
        if getattr(train_args, "n_gpu", 0) > 1 and not split_across_devices:
            raise ConfigurationError(
                "Several GPUs are visible to one process, so the trainer would use nn.DataParallel, which patched "
                "models don't support. Launch with torchrun, or pick one GPU with CUDA_VISIBLE_DEVICES."
            )
