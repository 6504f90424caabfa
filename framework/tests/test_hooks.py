"""A misspelt hook is an error, and a plugin's own members are not."""

from functools import cached_property

import pytest

from trainboost import (
    PLUGIN_REGISTRATIONS,
    AccelerationFramework,
    AccelerationPlugin,
    ConfigurationError,
    MissingPackageError,
)


def hook(self, *args, **kwargs):
    pass


@pytest.mark.parametrize(
    ("name", "member", "meant"),
    [
        ("augmentaton", hook, "augmentation"),
        ("callback", hook, "callbacks"),
        ("check_jobs", hook, "check_job"),
        ("chekc", hook, "check"),
        ("on_by_defaults", classmethod(hook), "on_by_default"),
        ("requires_augmentaion", True, "requires_augmentation"),
        ("requires_augmentaion", property(hook), "requires_augmentation"),
        ("restricted_model_arch", ["Llama"], "restricted_model_archs"),
        ("prepar", lambda self, trainer: super().prepar(trainer), "prepare"),
        ("meet", hook, "check_compatibility"),
    ],
)
def test_a_misspelt_hook_is_refused_with_the_nearest_name(register, name, member, meant):
    with pytest.raises(ConfigurationError, match=f"Mine.{name} is not a hook.*Did you mean '{meant}'"):
        register("Mine", ["a"], **{name: member})
    assert not [entry for entry in PLUGIN_REGISTRATIONS if entry.configuration_paths == ["a"]]


def test_a_misspelt_hook_is_found_in_a_mixin():
    mixin = type("Mixin", (), {"augmentaton": hook})
    with pytest.raises(ConfigurationError, match="Did you mean 'augmentation'"):
        AccelerationPlugin.register_plugin(type("Mine", (AccelerationPlugin, mixin), {}), ["a"])


@pytest.mark.parametrize(
    ("name", "member", "cure"),
    [
        ("augmentation", lambda self, model: model, r"a method that takes \(model, train_args, modifiable_args\)"),
        ("augmentation", lambda self, model, args, others: model, "modifiable_args"),
        ("callbacks", lambda self, model: [], r"\(model, \*\*kwargs\)"),
        ("callbacks", [], "not a callable"),
        ("report", lambda self, model: [], r"takes \(\)"),
        ("report", lambda: None, r"takes \(\)"),
        ("on_by_default", lambda self, config: True, "a class method"),
    ],
)
def test_a_hook_that_cannot_be_called_is_refused_with_its_signature(register, name, member, cure):
    with pytest.raises(ConfigurationError, match=f"Mine.{name} can't be called as a hook.*{cure}"):
        register("Mine", ["a"], **{name: member})


@pytest.mark.parametrize(
    "members",
    [
        {"prepare_model": hook, "check_model": hook, "options": None, "key": "a", "_augmentaton": hook},
        {"backend": "triton", "prepared": False, "stages": hook},
        {"callback": hook, "callbacks": hook},
        {"meet": hook, "check_compatibility": hook},
        {"reporter": hook, "prepare": lambda self, trainer: [self.reporter() for _ in trainer]},
        {"state": {}, "size": property(lambda self: self.state)},
        {"stages": 2, "size": cached_property(lambda self: self.stages)},
        {"reason_to_skip": staticmethod(lambda model: None), "check": lambda self, a, b, c, d=None: None},
    ],
    ids=" ".join,
)
def test_members_of_its_own_are_accepted(register, members):
    register("Mine", ["a"], **members)
    assert list(AccelerationFramework({"plugins": {"a": {}}}).active_plugins) == ["Mine"]


def test_the_hooks_of_fms_acceleration_take_effect(register):
    def callbacks(self, model=None, accelerator=None):
        return [(model, accelerator)]

    register("Mine", ["a"], get_callbacks_and_ready_for_train=callbacks, require_packages={"json"})
    built = AccelerationFramework({"plugins": {"a": {}}})
    assert built.get_callbacks_and_ready_for_train("model", "accelerator") == [("model", "accelerator")]
    register("Needy", ["b"], require_packages={"no_such_package"})
    with pytest.raises(MissingPackageError, match="no_such_package"):
        AccelerationFramework({"plugins": {"b": {}}})


def test_an_installed_plugin_with_a_misspelt_hook_is_named_with_its_package(tmp_path, monkeypatch):
    (tmp_path / "misspelt_plugin.py").write_text(
        "from trainboost import AccelerationPlugin\n"
        "class Plugin(AccelerationPlugin):\n"
        "    requires_augmentaion = True\n"
        "AccelerationPlugin.register_plugin(Plugin, ['misspelt'])\n"
    )
    (info := tmp_path / "misspelt-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: misspelt\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[trainboost.plugins]\nmisspelt = misspelt_plugin:Plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MissingPackageError, match=r"misspelt has a faulty plugin.*mean 'requires_augmentation'"):
        AccelerationFramework({"plugins": {"misspelt": {}}})
