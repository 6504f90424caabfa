import pytest

from trainboost import PLUGIN_REGISTRATIONS, AccelerationPlugin


@pytest.fixture
def register():
    """Makes and registers a plugin class, for one test."""
    made = []

    def make(name, paths, **members):
        made.append(type(name, (AccelerationPlugin,), members))
        AccelerationPlugin.register_plugin(made[-1], configuration_paths=paths)
        return made[-1]

    yield make
    PLUGIN_REGISTRATIONS[:] = [entry for entry in PLUGIN_REGISTRATIONS if entry.plugin not in made]
