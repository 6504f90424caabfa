"""The plugin's side: the base class and the registry."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar

from trainboost.hooks import verify_hooks

if TYPE_CHECKING:
    from trainboost.options import Options
    from trainboost.report import PatchRecord


class Stage(IntEnum):
    """Plugins augment the model in this order, whatever their order in the file."""

    ADAPTERS = 1
    KERNELS = 2
    PLACEMENT = 3


@dataclass
class PluginRegistration:
    """A plugin class, and the dotted paths under `plugins:` that activate it."""

    plugin: type[AccelerationPlugin]
    configuration_paths: list[str]


PLUGIN_REGISTRATIONS: list[PluginRegistration] = []
"""Every plugin that has been imported so far."""


class AccelerationPlugin:
    """Every member is optional, and a subclass needn't call this constructor.

    One instance may serve several models, such as a policy and its reference. A hook's arguments are those of the
    `AccelerationFramework` method with the same name, unless it says otherwise.

    Args:
        configurations: The mapping under the plugin's paths. Those of several paths are merged.
    """

    stage: ClassVar[Stage] = Stage.KERNELS
    options_class: ClassVar[type[Options] | None] = None
    restricted_model_archs: Collection[str] | None = None
    """Class names of the only models that the plugin serves."""
    required_packages: Collection[str] | None = None
    """Import names, checked before the plugin is built."""
    provides: Collection[str] = ()
    """Its capabilities. Hosts and other plugins ask for these, and never for its name or path."""
    conflicts: Mapping[str, str] = {}
    """Capabilities that it can't stack with, each with the reason and the cure for the error message."""
    memory_effects: Collection[str] = ()
    """How it changes memory use, for `trainboost plan` and other estimates."""
    switch_keys: Sequence[str] = ()
    """For a plugin that shares its path with another: the keys that only it needs."""
    requires_custom_loading: bool = False
    """Whether `model_loader` owns the load. At most one active plugin may."""
    requires_adapters: bool = False
    """Whether it freezes the weights, so that a host can refuse full fine-tuning before they load."""
    requires_augmentation: bool = False
    requires_agumentation: bool = False
    require_packages: Collection[str] | None = None
    """These two are fms-acceleration's spellings. Override either theirs or ours."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for pair in ({"requires_augmentation", "requires_agumentation"}, {"required_packages", "require_packages"}):
            if len(overridden := pair & vars(cls).keys()) == 1:
                setattr(cls, (pair - overridden).pop(), vars(cls)[overridden.pop()])

    def __init__(self, configurations: Mapping[str, Any]) -> None:
        self.configurations = configurations

    @staticmethod
    def register_plugin(plugin: type[AccelerationPlugin], configuration_paths: Sequence[str]) -> None:
        """Activate the class `plugin` whenever one of the dotted `configuration_paths` exists under `plugins:`."""
        if isinstance(configuration_paths, str) or not configuration_paths:
            raise ValueError(f"{plugin.__name__} needs a list of configuration paths, such as ['training.mine'].")
        verify_hooks(plugin, AccelerationPlugin)
        PLUGIN_REGISTRATIONS[:] = [entry for entry in PLUGIN_REGISTRATIONS if entry.plugin is not plugin]
        PLUGIN_REGISTRATIONS.append(PluginRegistration(plugin, list(configuration_paths)))

    @classmethod
    def on_by_default(cls, model_config: Any) -> bool:
        """Whether a host with no YAML should run this plugin on a model with the transformers config `model_config`."""
        return False

    @classmethod
    def is_wanted(cls, section: Mapping[str, Any]) -> bool:
        """For a plugin that shares its path with another: whether `section`, the mapping there, asks for it too."""
        return True

    @classmethod
    def backends(cls) -> dict[str, str]:
        """Each back end that the plugin has, and whether it can run on this machine."""
        return {}

    def check_compatibility(self, plugins: Sequence[AccelerationPlugin]) -> None:
        """Raise a `TrainboostError` if it can't work among the active `plugins`, for a reason beyond `conflicts`."""

    def check_job(self, model_config: Any, train_args: Any, peft_config: Any) -> None:
        """Raise a `TrainboostError` if these arguments can't work. A host may ask before any weights load."""

    def model_loader(self, model_path: str, **kwargs: Any) -> Any:
        """Own the load."""
        raise NotImplementedError(f"{type(self).__name__} sets requires_custom_loading but has no model_loader.")

    def loader_arguments(self, model_path: str, **kwargs: Any) -> dict[str, Any]:
        """Join the load of `model_path` that another plugin, or transformers, owns: return its new `kwargs`."""
        return kwargs

    def place(self, model: Any) -> Any:
        """Join a load: put the loaded `model` where it will run, and return it."""
        return model

    def reason_to_skip(self, model: Any) -> str | None:
        """Why it doesn't apply to `model`, or None. With a reason, its later hooks aren't called for that model."""
        return None

    def check(self, model: Any, train_args: Any, modifiable_args: tuple[Any, ...]) -> None:
        """Raise a `TrainboostError` if `augmentation` can't take these. Runs before any plugin changes the model."""

    def augmentation(
        self, model: Any, train_args: Any, modifiable_args: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        """Change the model. A plugin that installs adapters returns `None` in place of the PEFT config."""
        return model, modifiable_args

    def callbacks(self, model: Any, **kwargs: Any) -> list[Any]:
        """Callbacks for the trainer. Forgetting them may cost speed or raise, but must not change the result."""
        return self.get_callbacks_and_ready_for_train(model, kwargs.get("accelerator"))

    def get_callbacks_and_ready_for_train(self, model: Any, accelerator: Any) -> list[Any]:
        """fms-acceleration's form of `callbacks`. Override either."""
        return []

    def prepare(self, trainer: Any) -> None:
        """Change this trainer instance before training, where a callback would run too late."""

    def report(self) -> list[PatchRecord]:
        """What was patched, what was left and why, and how often each patch ran. Records of one name are added up."""
        return []
