"""The host's side: builds the configured plugins and runs them in order."""

import warnings
from collections.abc import Sequence
from functools import reduce
from itertools import permutations
from typing import Any, Self

from trainboost import discovery
from trainboost.config import Section, Source, merge_sections, read_sections
from trainboost.errors import ConfigurationError, MissingPackageError, UnsupportedModelError
from trainboost.plugin import AccelerationPlugin
from trainboost.report import PatchRecord, PluginReport, Report, by_name

_Chosen = dict[type[AccelerationPlugin], dict[str, Section]]


class AccelerationFramework:
    """The plugins that one configuration asks for.

    Args:
        configuration_file: A path or a mapping. With none, `ACCELERATION_FRAMEWORK_CONFIG_FILE` names the file.
    """

    active_plugins: dict[str, AccelerationPlugin]
    """By class name, in the order in which they run."""
    plugins_require_custom_loading: list[str]
    """The names of the plugins that own or join the load."""

    def __init__(self, configuration_file: Source | None = None) -> None:
        problems: list[str] = []
        sections = read_sections(configuration_file, discovery.known_paths(), problems)
        if not sections and not problems:
            raise ConfigurationError(
                "No plugins could be configured: there is no section under 'plugins:'. "
                "Add one, such as 'training: {fused_ops_and_kernels: {}}'."
            )
        self._activate(
            {
                entry.plugin: {path: sections[path] for path in entry.configuration_paths if path in sections}
                for entry in discovery.registrations_for(sections)
            },
            problems,
        )

    @classmethod
    def from_defaults(cls, model_config: Any, with_loaders: bool = True) -> Self:
        """The installed plugins that are on by default for the transformers config `model_config`, if any.

        For a model that is loaded already, `with_loaders=False` leaves out those that would own the load.
        """
        framework = cls.__new__(cls)
        framework._activate(_on_by_default(model_config, with_loaders))
        return framework

    def add_default_loader(self, model_config: Any) -> None:
        """Unless a plugin owns the load already, add the installed one that does so by default for `model_config`."""
        if not any(plugin.requires_custom_loading for plugin in self.active_plugins.values()):
            defaults = _on_by_default(model_config).items()
            self._activate({each: found for each, found in defaults if each.requires_custom_loading} | self._chosen)

    def set_options(self, path: str, **options: Any) -> None:
        """Switch on the section at the dotted `path`, with `options` over its own keys. Call it before loading."""
        for entry in discovery.registrations_for({path: options}):
            sections = self._chosen.setdefault(entry.plugin, {})
            sections[path] = {**sections.get(path, {}), **options}
        self._activate(self._chosen)

    def enable(self, capability: str, **options: Any) -> None:
        """As `set_options`, with these `options`, for the installed plugin that provides `capability`."""
        self.set_options(discovery.path_providing(capability), **options)

    def disable(self, capability: str) -> list[str]:
        """Switch off every plugin that provides `capability`. Returns the keys of the file that this leaves out."""
        dropped = [kind for kind in self._chosen if capability in self.active_plugins[kind.__name__].provides]
        keys = [self._key_of(kind) for kind in dropped]
        for kind in dropped:
            paths = self._chosen.pop(kind)
            for sections in self._chosen.values():
                for path in paths.keys() & sections.keys():
                    sections[path] = {key: each for key, each in sections[path].items() if key not in kind.switch_keys}
        self._activate(self._chosen)
        return keys

    def provides(self, capability: str) -> bool:
        """Whether an active plugin provides `capability`."""
        return any(capability in plugin.provides for plugin in self.active_plugins.values())

    @property
    def memory_effects(self) -> frozenset[str]:
        """The union of the active plugins' `memory_effects`."""
        return frozenset(effect for plugin in self.active_plugins.values() for effect in plugin.memory_effects)

    def configuration(self) -> dict[str, Any]:
        """The sections in force, as the constructor takes them."""
        plugins: dict[str, Any] = {}
        for sections in self._chosen.values():
            for path, section in sections.items():
                reduce(lambda node, key: node.setdefault(key, {}), path.split("."), plugins).update(section)
        return {"plugins": plugins}

    def keep_only_loader(self) -> None:
        """Drop every plugin but the one that owns the load. The model then has the same weights, placed as stock."""
        self._activate({each: found for each, found in self._chosen.items() if each.requires_custom_loading})

    def _activate(self, chosen: _Chosen, problems: Sequence[str] = ()) -> None:
        self._chosen = chosen
        self._model: Any = None
        self._skipped: dict[str, PatchRecord] = {}
        self.active_plugins = {}
        for plugin in chosen:
            discovery.check_required_packages(plugin)
        for plugin in sorted(chosen, key=lambda plugin: (plugin.stage, plugin.__name__)):
            if plugin.__name__ in self.active_plugins:
                raise ConfigurationError(f"Two configured plugins are both named {plugin.__name__}. Rename one.")
            section = merge_sections(chosen[plugin])
            try:
                self.active_plugins[plugin.__name__] = plugin(section)
            except ConfigurationError as error:
                problems = [*problems, f"In '{', '.join(chosen[plugin])}': {error}"]
        if problems:
            raise ConfigurationError("\n".join(problems))
        owners = [name for name, plugin in self.active_plugins.items() if plugin.requires_custom_loading]
        if len(owners) > 1:
            raise ConfigurationError(
                f"Only one plugin can load the model, but {' and '.join(owners)} each do. Remove all sections but one."
            )
        self._check_compatibility()
        self.plugins_require_custom_loading = [
            name for name, plugin in self.active_plugins.items() if name in owners or _joins_load(plugin)
        ]

    def _check_compatibility(self) -> None:
        plugins = list(self.active_plugins.values())
        for plugin in plugins:
            plugin.check_compatibility(plugins)
        for plugin, other in permutations(plugins, 2):
            for capability in plugin.conflicts.keys() & other.provides:
                first, second = self._key_of(type(other)), self._key_of(type(plugin))
                raise ConfigurationError(
                    f"'{first}' and '{second}' don't work together: {plugin.conflicts[capability]}"
                )

    def _key_of(self, kind: type[AccelerationPlugin]) -> str:
        """The YAML key that switched this plugin on, for messages."""
        return next(iter(kind.switch_keys or self._chosen[kind])).rpartition(".")[2]

    @property
    def requires_custom_loading(self) -> bool:
        """Whether the model must be loaded through `model_loader`."""
        return bool(self.plugins_require_custom_loading)

    @property
    def requires_augmentation(self) -> bool:
        """Whether the model must go through `augmentation`."""
        return any(map(_augments, self.active_plugins.values()))

    requires_agumentation = requires_augmentation

    @property
    def requires_adapters(self) -> bool:
        """Whether a plugin freezes the weights, so that only adapters can train."""
        return any(plugin.requires_adapters for plugin in self.active_plugins.values())

    def check_job(self, model_config: Any, train_args: Any, peft_config: Any = None) -> None:
        """Refuse arguments that a plugin can't work with. Call it before the load; `augmentation` calls it too.

        Args:
            model_config: The model's transformers config.
            train_args: The trainer's `TrainingArguments`, or None if there is no trainer.
            peft_config: The adapters to train, or None for full fine-tuning.
        """
        for plugin in self.active_plugins.values():
            plugin.check_job(model_config, train_args, peft_config)

    def model_loader(self, model_path: str, **kwargs: Any) -> Any:
        """Load a model through the plugins. It can generate at once, before any augmentation.

        Args:
            model_path: A folder or a hub name.
            **kwargs: What `from_pretrained` takes. `use_kernels` is off unless it is given.
        """
        if not self.requires_custom_loading:
            raise NotImplementedError("No active plugin takes part in loading. Use from_pretrained.")
        if "torch_dtype" in kwargs:
            kwargs.setdefault("dtype", kwargs.pop("torch_dtype"))
        plugins = [self.active_plugins[name] for name in self.plugins_require_custom_loading]
        for plugin in plugins:
            kwargs = plugin.loader_arguments(model_path, **kwargs)
        owner = next((plugin for plugin in plugins if plugin.requires_custom_loading), None)
        model = (owner.model_loader if owner else discovery.default_loader())(model_path, **kwargs)
        self._check_architecture(model)
        for plugin in plugins:
            model = plugin.place(model)
        self._model = model
        return model

    def augmentation(
        self, model: Any, train_args: Any = None, modifiable_args: Sequence[Any] = (None,)
    ) -> tuple[Any, tuple[Any, ...]]:
        """Let each plugin change the model. Returns it with the new `modifiable_args`.

        Args:
            model: A transformers model, or PEFT's wrapper of one. Call this for each model that is to be accelerated.
            train_args: The trainer's `TrainingArguments`, or None if there is no trainer.
            modifiable_args: Its first item is the PEFT config, which becomes None if a plugin installs the adapters.
        """
        modifiable_args = tuple(modifiable_args)
        self._check_architecture(model)
        self.check_job(getattr(model, "config", None), train_args, next(iter(modifiable_args), None))
        plugins = self.plugins_for(model)
        for plugin in plugins:
            plugin.check(model, train_args, modifiable_args)
        for plugin in filter(_augments, plugins):
            model, modifiable_args = plugin.augmentation(model, train_args, modifiable_args=modifiable_args)
        self._model = model
        return model, tuple(modifiable_args)

    def plugins_for(self, model: Any) -> list[AccelerationPlugin]:
        """The active plugins that apply to `model`. The report says why others don't, and a warning if none does."""
        reasons = {name: why for name, plugin in self.active_plugins.items() if (why := plugin.reason_to_skip(model))}
        plugins = [plugin for name, plugin in self.active_plugins.items() if name not in reasons]
        for reason in () if plugins else {*reasons.values()} - {each.left[""] for each in self._skipped.values()}:
            warnings.warn(f"trainboost can't speed up this model, which trains as before: {reason}.", stacklevel=3)
        self._skipped |= {name: PatchRecord("model", left={"": reason}) for name, reason in reasons.items()}
        return plugins

    def callbacks(self, model: Any = None, **kwargs: Any) -> list[Any]:
        """The callbacks to add to the trainer.

        Args:
            model: The model to train. By default, the one last loaded or augmented.
            **kwargs: Passed on to each plugin. `prepare` passes `accelerator`.
        """
        model = self._model if model is None else model
        plugins = self.active_plugins.values() if model is None else self.plugins_for(model)
        found = {id(callback): callback for plugin in plugins for callback in plugin.callbacks(model, **kwargs)}
        return [*found.values()]  # plugins may share one

    def get_callbacks_and_ready_for_train(self, model: Any = None, accelerator: Any = None) -> list[Any]:
        """`callbacks` for `model` and the trainer's `accelerator`, under fms-acceleration's name."""
        return self.callbacks(model, accelerator=accelerator)

    def prepare(self, trainer: Any) -> None:
        """Add the callbacks to `trainer`, which is built but not yet training. Plugins may rebind methods on it."""
        for plugin in self.plugins_for(trainer.model):
            plugin.prepare(trainer)
        for callback in self.callbacks(trainer.model, accelerator=trainer.accelerator):
            trainer.add_callback(callback)

    def report(self) -> Report:
        """Per plugin: its version, what it patched, what it left and why, the back end, and how often each ran."""
        report = Report()
        for name, plugin in self.active_plugins.items():
            records = [*plugin.report(), *([self._skipped[name]] if name in self._skipped else [])]
            report[name] = PluginReport(*discovery.origin_of(type(plugin).__module__), by_name(records))
        return report

    def _check_architecture(self, model: Any) -> None:
        names = getattr(getattr(model, "config", None), "architectures", None) or [type(model).__name__]
        for name, plugin in self.active_plugins.items():
            if plugin.restricted_model_archs and not set(names) & set(plugin.restricted_model_archs):
                raise UnsupportedModelError(
                    f"{name} serves only {', '.join(sorted(plugin.restricted_model_archs))}, not {', '.join(names)}. "
                    "Remove its section, or use one of those models."
                )


def _on_by_default(model_config: Any, with_loaders: bool = True) -> _Chosen:
    chosen: _Chosen = {}
    for found in discovery.installed_plugins():
        if found.plugin is None:
            warnings.warn(f"Skipping a plugin. {found.error}", stacklevel=3)
        elif (with_loaders or not found.plugin.requires_custom_loading) and found.plugin.on_by_default(model_config):
            try:
                discovery.check_required_packages(found.plugin)
            except MissingPackageError as error:
                if found.plugin.requires_custom_loading:  # the model wouldn't load without it
                    raise
                warnings.warn(f"Skipping a plugin. {error}", stacklevel=3)
            else:
                chosen[found.plugin] = {found.configuration_paths[0]: {}}
    return chosen


def _augments(plugin: AccelerationPlugin) -> bool:
    return plugin.requires_augmentation or plugin.requires_agumentation


def _joins_load(plugin: AccelerationPlugin) -> bool:
    hooks = ("loader_arguments", "place")
    return any(getattr(type(plugin), hook) is not getattr(AccelerationPlugin, hook) for hook in hooks)
