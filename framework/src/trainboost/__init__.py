"""Stacks plugins that speed up Hugging Face fine-tuning without changing what is learned."""

from trainboost.allocator import keep_freed_memory, return_freed_memory
from trainboost.config import read_yaml
from trainboost.discovery import InstalledPlugin, installed_plugins
from trainboost.errors import ConfigurationError, MissingPackageError, TrainboostError, UnsupportedModelError
from trainboost.framework import AccelerationFramework
from trainboost.hosting import boost
from trainboost.plugin import PLUGIN_REGISTRATIONS, AccelerationPlugin, PluginRegistration, Stage
from trainboost.report import PatchRecord, PluginReport, Report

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
