"""Finds plugins through entry points, and imports only those that are asked for."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Any

from trainboost.errors import ConfigurationError, MissingPackageError
from trainboost.plugin import PLUGIN_REGISTRATIONS, AccelerationPlugin, PluginRegistration

ENTRY_POINT_GROUP = "trainboost.plugins"

# For install hints only: nothing is imported by these names.
_PACKAGE_HINTS = {
    "peft.quantization.auto_gptq": "trainboost-peft",
    "peft.quantization.bitsandbytes": "trainboost-peft",
    "peft.quantization.prequantized": "trainboost-peft",
    "peft.quantization.fused_ops_and_kernels": "trainboost-fused-ops",
    "training.fused_ops_and_kernels": "trainboost-fused-ops",
    "training.attention.padding_free": "trainboost-padding-free",
    "training.dataloader.multipack": "trainboost-padding-free",
    "training.moe.megablocks": "trainboost-moe",
    "training.moe.scattermoe": "trainboost-moe",
    "training.distributed.ddp": "trainboost-distributed",
    "training.distributed.fsdp": "trainboost-distributed",
    "training.distributed.tensor_parallel": "trainboost-distributed",
    "training.distributed.pipeline_parallel": "trainboost-distributed",
    "training.layer_streaming": "trainboost-streaming",
    "training.long_context": "trainboost-long-context",
    "training.cuda_graphs": "trainboost-cuda-graphs",
}
_CAPABILITY_HINTS = {
    "sharded_weights": "trainboost-distributed",
    "streamed_weights": "trainboost-streaming",
    "activation_budget": "trainboost-long-context",
}
_PIP_NAMES = {"flash_attn": "flash-attn", "stk": "stanford-stk", "yaml": "PyYAML"}


@dataclass(frozen=True)
class InstalledPlugin:
    """A plugin that an installed package offers, or the reason why it doesn't import."""

    package: str
    """The distribution's name."""
    version: str
    configuration_paths: list[str]
    plugin: type[AccelerationPlugin] | None = None
    """None if it doesn't import."""
    error: str | None = None


def installed_plugins() -> list[InstalledPlugin]:
    """Import every installed plugin. A broken one is listed with its error, and spoils no other."""
    by_target: dict[str, list[EntryPoint]] = {}
    for entry in _entries():
        by_target.setdefault(entry.value, []).append(entry)
    found = []
    for entries in by_target.values():
        package, version = _origin(entries[0])
        paths = [entry.name for entry in entries]
        try:
            plugin = _load(entries[0])
        except MissingPackageError as error:
            found.append(InstalledPlugin(package, version, paths, error=str(error)))
        else:
            found.append(InstalledPlugin(package, version, _registration(plugin).configuration_paths, plugin))
    return found


def known_paths() -> set[str]:
    registered = {path for entry in PLUGIN_REGISTRATIONS for path in entry.configuration_paths}
    return registered | {entry.name for entry in _entries()} | _PACKAGE_HINTS.keys()


def registrations_for(sections: Mapping[str, Mapping[str, Any]]) -> list[PluginRegistration]:
    """The plugins that these sections switch on. A section that no installed plugin reads is an error."""
    for entry in _entries():
        if entry.name in sections:
            _load(entry)
    found = [
        entry
        for entry in PLUGIN_REGISTRATIONS
        if any(path in sections and entry.plugin.is_wanted(sections[path]) for path in entry.configuration_paths)
    ]
    for path in sections:
        if not any(path in entry.configuration_paths for entry in found):
            package = _PACKAGE_HINTS.get(path, "that offers it")
            raise MissingPackageError(
                f"The section '{path}' needs the package {package}, which is not installed. "
                "Install it, or remove the section."
            )
    return found


def path_providing(capability: str) -> str:
    """The first configuration path of a plugin whose class provides `capability`."""
    errors = [found.error for found in installed_plugins() if found.error]  # this also registers the plugins
    for entry in PLUGIN_REGISTRATIONS:
        if isinstance(entry.plugin.provides, Collection) and capability in entry.plugin.provides:
            return entry.configuration_paths[0]
    package = _CAPABILITY_HINTS.get(capability, "that offers it")
    raise MissingPackageError(" ".join([f"No plugin provides '{capability}'. Install the package {package}.", *errors]))


def default_loader() -> Callable[..., Any]:
    """What loads a model when no plugin owns the load. The kit supplies it."""
    for entry in entry_points(group="trainboost.hooks", name="default_loader"):
        return entry.load()
    raise MissingPackageError("Loading a model needs the package trainboost-kit. Install it with trainboost.")


def check_required_packages(plugin: type[AccelerationPlugin]) -> None:
    required = plugin.required_packages
    if isinstance(required, property):  # as fms-acceleration's plugins declare it
        required = object.__new__(plugin).required_packages
    if missing := [name for name in required or () if not _importable(name)]:
        install = " ".join(_PIP_NAMES.get(name, name.split(".")[0]) for name in missing)
        raise MissingPackageError(f"{plugin.__name__} needs {', '.join(missing)}. Run: pip install {install}")


@cache
def origin_of(module: str) -> tuple[str, str]:
    """The distribution that a plugin's module came from, and its version."""
    root = module.split(".")[0]
    for entry in _entries():
        if entry.module.split(".")[0] == root:
            return _origin(entry)
    return root, "unversioned"


def _entries() -> list[EntryPoint]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: (entry.value, entry.name))


def _origin(entry: EntryPoint) -> tuple[str, str]:
    return (entry.dist.name, entry.dist.version) if entry.dist else (entry.module, "unversioned")


def _registration(plugin: object) -> PluginRegistration:
    for entry in PLUGIN_REGISTRATIONS:
        if entry.plugin is plugin:
            return entry
    raise LookupError("its entry point must name a class that was passed to register_plugin")


def _load(entry: EntryPoint) -> type[AccelerationPlugin]:
    try:
        return _registration(entry.load()).plugin
    except ConfigurationError as error:  # one of its hooks is wrong, which reinstalling wouldn't cure
        raise MissingPackageError(f"The package {_origin(entry)[0]} has a faulty plugin. {error}") from error
    except Exception as error:
        raise MissingPackageError(
            f"The package {_origin(entry)[0]}, which reads '{entry.name}', is installed but doesn't load "
            f"({type(error).__name__}: {error}). Reinstall it, or remove the section."
        ) from error


def _importable(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ImportError:
        return False
