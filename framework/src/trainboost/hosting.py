"""The one-line host, for a trainer that is already built."""

import os
from typing import Any

from trainboost.config import CONFIG_VARIABLE, Source
from trainboost.errors import ConfigurationError
from trainboost.framework import AccelerationFramework

_FRAMEWORK = "_trainboost_framework"


def boost(trainer: Any, configuration: Source | None = None) -> AccelerationFramework:
    """Accelerate a transformers or TRL trainer. Call it before `trainer.train()`, and print the result's `report()`.

    Args:
        trainer: Its model is changed in place, and so are its reference, teachers and reward models.
        configuration: A path or a mapping. With none, the file in `ACCELERATION_FRAMEWORK_CONFIG_FILE`, or else the
            installed plugins that are on by default and take no part in loading.
    """
    if not (hasattr(trainer, "add_callback") and hasattr(trainer, "model")):
        raise ConfigurationError(f"boost takes a trainer, not a {type(trainer).__name__}. Build the trainer first.")
    if getattr(trainer, "model_init", None) is not None:
        raise ConfigurationError("With model_init, train() would build a new, stock model. Give the trainer a model.")
    if (earlier := vars(trainer).get(_FRAMEWORK)) is not None:
        if configuration is None or AccelerationFramework(configuration).configuration() == earlier.configuration():
            return earlier
        raise ConfigurationError("This trainer is boosted already, with other plugins. Build a new model and trainer.")
    if configuration is None and not os.environ.get(CONFIG_VARIABLE):
        framework = AccelerationFramework.from_defaults(getattr(trainer.model, "config", None), with_loaders=False)
        if any(plugin.reason_to_skip(trainer.model) for plugin in framework.active_plugins.values()):
            framework.disable("several_ranks")  # an unusual model keeps the trainer's own data parallelism
        if not framework.plugins_for(trainer.model):
            return vars(trainer).setdefault(_FRAMEWORK, framework)  # the defaults don't suit this model
    else:
        framework = AccelerationFramework(configuration)
    if framework.requires_custom_loading:
        raise ConfigurationError(
            f"{' and '.join(framework.plugins_require_custom_loading)} must take part in loading the model, which has "
            "happened already. Load it with AccelerationFramework.model_loader, or remove that section."
        )
    if framework.augmentation(trainer.model, trainer.args)[0] is not trainer.model:
        raise ConfigurationError(
            "A plugin replaces the model. Call framework.augmentation before building the trainer."
        )
    framework.prepare(trainer)
    vars(trainer)[_FRAMEWORK] = framework
    return framework
