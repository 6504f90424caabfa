"""Stacks plugins that speed up Hugging Face fine-tuning without changing what is learned."""

import sys

from trainboost.config import read_yaml
from trainboost.discovery import InstalledPlugin, installed_plugins
from trainboost.errors import ConfigurationError, MissingPackageError, TrainboostError, UnsupportedModelError
from trainboost.framework import AccelerationFramework
from trainboost.hosting import boost
from trainboost.moved import MovedModules, moved_names
from trainboost.plugin import PLUGIN_REGISTRATIONS, AccelerationPlugin, PluginRegistration, Stage
from trainboost.report import PatchRecord, PluginReport, Report

sys.meta_path.insert(0, MovedModules())
__getattr__ = moved_names(
    keep_freed_memory="trainboost.allocator:keep_freed_memory",
    return_freed_memory="trainboost.allocator:return_freed_memory",
)

__all__ = [
    "PLUGIN_REGISTRATIONS",
    "AccelerationFramework",
    "AccelerationPlugin",
    "ConfigurationError",
    "InstalledPlugin",
    "MissingPackageError",
    "PatchRecord",
    "PluginRegistration",
    "PluginReport",
    "Report",
    "Stage",
    "TrainboostError",
    "UnsupportedModelError",
    "boost",
    "installed_plugins",
    "keep_freed_memory",
    "read_yaml",
    "return_freed_memory",
]
