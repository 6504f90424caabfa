import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from transformers import GPT2Config, LlamaConfig

from trainboost import (
    PLUGIN_REGISTRATIONS,
    AccelerationFramework,
    AccelerationPlugin,
    ConfigurationError,
    MissingPackageError,
    PatchRecord,
    PluginRegistration,
    Stage,
    UnsupportedModelError,
    installed_plugins,
)


def framework(*paths):
    return AccelerationFramework({"plugins": {path: {} for path in paths}})


def noting(note):
    def augmentation(self, model, train_args, modifiable_args):
        model.append(note)
        return model, modifiable_args

    return {"requires_augmentation": True, "augmentation": augmentation}


def test_importing_needs_no_torch():
    program = "import sys, trainboost, trainboost.options; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_registration_is_recorded_once(register):
    plugin = register("Mine", ["a"])
    AccelerationPlugin.register_plugin(plugin, configuration_paths=["a"])
    assert PLUGIN_REGISTRATIONS.count(PluginRegistration(plugin, ["a"])) == 1


def test_each_framework_has_its_own_plugins(register):
    register("First", ["a"], __init__=lambda self, section: None)
    register("Second", ["b"])
    first, second = framework("a"), framework("b")
    assert (list(first.active_plugins), list(second.active_plugins)) == (["First"], ["Second"])
    assert not first.requires_augmentation
    assert not first.requires_custom_loading
    with pytest.raises(NotImplementedError):
        first.model_loader("name")


@pytest.mark.parametrize("spelling", ["requires_augmentation", "requires_agumentation"])
@pytest.mark.parametrize("value", [True, property(lambda self: True)])
def test_both_spellings_work(register, spelling, value):
    register("Mine", ["a"], augmentation=noting("ran")["augmentation"], **{spelling: value})
    built = framework("a")
    for holder in (built, built.active_plugins["Mine"]):
        assert holder.requires_augmentation
        assert holder.requires_agumentation
    assert built.augmentation([], None, modifiable_args=("peft",)) == (["ran"], ("peft",))


def test_augmentation_runs_by_stage_and_threads_the_peft_config(register):
    register("Placer", ["a"], stage=Stage.PLACEMENT, **noting("placement"))
    register("Fuser", ["b"], **noting("kernels"))
    consume = {"augmentation": lambda self, model, args, modifiable_args: ([*model, "adapters"], (None,))}
    register("Adapter", ["c"], stage=Stage.ADAPTERS, requires_augmentation=True, **consume)
    assert framework("a", "b", "c").augmentation([], None, ("peft",)) == (["adapters", "kernels", "placement"], (None,))


def refuse(self, *args):
    raise UnsupportedModelError("Late can't")


@pytest.mark.parametrize("members", [{"restricted_model_archs": ["OtherModel"]}, {"check": refuse}])
def test_every_check_runs_before_the_first_change(register, members):
    register("Early", ["a"], stage=Stage.ADAPTERS, **noting("changed"))
    register("Late", ["b"], **members)
    model = []
    with pytest.raises(UnsupportedModelError, match="Late"):
        framework("a", "b").augmentation(model, None, (None,))
    assert model == []


def test_a_listed_architecture_is_served(register):
    register("Mine", ["a"], restricted_model_archs={"LlamaForCausalLM"})
    model = SimpleNamespace(config=SimpleNamespace(architectures=["LlamaForCausalLM"]))
    assert framework("a").augmentation(model)[0] is model


@pytest.mark.parametrize("packages", [["json", "no_such_package"], property(lambda self: ["no_such_package"])])
def test_a_missing_package_stops_the_plugin_from_being_built(register, packages):
    register("Mine", ["a"], required_packages=packages, __init__=lambda *args: pytest.fail("built"))
    with pytest.raises(MissingPackageError, match=r"pip install no_such_package$"):
        framework("a")


def test_two_loaders_are_both_named(register):
    register("First", ["a"], requires_custom_loading=True)
    register("Second", ["b"], requires_custom_loading=True)
    with pytest.raises(ConfigurationError, match="First and Second"):
        framework("a", "b")


def test_one_plugin_owns_the_load_and_others_join(register):
    register("Owner", ["a"], requires_custom_loading=True, model_loader=lambda self, path, **kwargs: [path, kwargs])
    joining = {
        "loader_arguments": lambda self, path, **kwargs: {**kwargs, "device_map": "meta"},
        "place": lambda self, model: [*model, "placed"],
    }
    register("Joiner", ["b"], **joining)
    built = framework("a", "b")
    assert built.plugins_require_custom_loading == ["Joiner", "Owner"]
    assert built.model_loader("name", torch_dtype="half") == ["name", {"dtype": "half", "device_map": "meta"}, "placed"]


def test_with_no_owner_transformers_loads(register, tmp_path):
    import torch

    from trainboost_kit.testing.models import tiny_model

    tiny_model().save_pretrained(tmp_path)
    register("Joiner", ["a"], loader_arguments=lambda self, path, **kwargs: {**kwargs, "dtype": torch.float16})
    assert framework("a").model_loader(str(tmp_path)).dtype == torch.float16


def test_callbacks_reach_the_trainer_in_all_three_forms(register):
    hooks = {
        "callbacks": lambda self, model, **kwargs: [(model, kwargs.get("accelerator"))],
        "prepare": lambda self, trainer: setattr(trainer, "sampler", "ours"),
    }
    register("Mine", ["a"], **hooks)
    built = framework("a")
    built.augmentation("augmented")
    assert built.callbacks() == [("augmented", None)]
    assert built.get_callbacks_and_ready_for_train("model", "accelerator") == [("model", "accelerator")]
    added = []
    trainer = SimpleNamespace(model="wrapped", accelerator="accelerator", add_callback=added.append)
    built.prepare(trainer)
    assert (added, trainer.sampler) == ([("wrapped", "accelerator")], "ours")


def test_a_callback_that_plugins_share_is_given_once(register):
    shared = object()
    register("First", ["a"], callbacks=lambda self, model, **kwargs: [shared, "first's"])
    register("Second", ["b"], callbacks=lambda self, model, **kwargs: [shared, "second's"])
    assert framework("a", "b").callbacks("model") == [shared, "first's", "second's"]


def test_a_patch_that_matches_nothing_or_never_runs_is_not_active(register):
    records = [
        PatchRecord("absent", left={"layer": "odd shape"}),
        PatchRecord("idle", patched=["layer"], backend="triton"),
        PatchRecord("busy", patched=["layer"], calls=2, backend="native"),
    ]
    register("Mine", ["a"], report=lambda self: records)
    report = framework("a").report()
    facts = json.loads(json.dumps(report.to_dict()))["Mine"]
    assert {name: patch["active"] for name, patch in facts["patches"].items()} == {
        "absent": False,
        "idle": False,
        "busy": True,
    }
    assert facts["backend"] == "native"
    for line in ("absent: matched nothing", "layer: odd shape", "idle: 1 module, never ran", "ran 2 times (native)"):
        assert line in str(report)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A sound plugin and a broken one, as pip would leave them."""
    sound = (
        "from trainboost import AccelerationPlugin\n"
        "class Plugin(AccelerationPlugin):\n"
        "    on_by_default = classmethod(lambda cls, config: config.model_type == 'llama')\n"
        "AccelerationPlugin.register_plugin(Plugin, ['sound'])\n"
    )
    for name, source in {"sound": sound, "broken": "import absent_dependency"}.items():
        (tmp_path / f"{name}_plugin.py").write_text(source)
        info = tmp_path / f"{name}_plugin-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-plugin\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[trainboost.plugins]\n{name} = {name}_plugin:Plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("sound_plugin", None)
    PLUGIN_REGISTRATIONS[:] = [entry for entry in PLUGIN_REGISTRATIONS if entry.configuration_paths != ["sound"]]


@pytest.mark.usefixtures("installed")
def test_only_configured_plugins_are_imported(register):
    register("Local", ["a"])
    framework("a")
    assert "sound_plugin" not in sys.modules
    report = framework("sound").report()["Plugin"]
    assert (report.package, report.version) == ("sound-plugin", "1.2")
    with pytest.raises(MissingPackageError, match=r"broken-plugin.*absent_dependency"):
        framework("broken")


@pytest.mark.usefixtures("installed")
def test_defaults_depend_on_the_model_and_skip_a_broken_plugin():
    assert [found.package for found in installed_plugins() if found.error] == ["broken-plugin"]
    for config, expected in ((LlamaConfig(), True), (GPT2Config(), False)):
        with pytest.warns(UserWarning, match="broken-plugin"):
            assert ("Plugin" in AccelerationFramework.from_defaults(config).active_plugins) == expected


def test_a_conflict_is_refused_by_capability_and_names_both_keys(register):
    register("First", ["a"], provides=["tea"])
    register("Second", ["b"], conflicts={"tea": "it spills. Remove one."})
    assert not framework("b").provides("tea")
    with pytest.raises(ConfigurationError, match="'a' and 'b' don't work together: it spills"):
        framework("a", "b")


def test_a_host_switches_plugins_by_capability(register):
    register("First", ["a"], provides=["tea"], memory_effects=["lean"])
    register("Second", ["b"])
    host = framework("b")
    host.enable("tea", cups=2)
    assert (host.active_plugins["First"].configurations, host.memory_effects) == ({"cups": 2}, {"lean"})
    assert (host.disable("tea"), list(host.active_plugins), host.memory_effects) == (["a"], ["Second"], set())
    with pytest.raises(MissingPackageError, match="No plugin provides 'coffee'"):
        host.enable("coffee")


def test_the_compatibility_hook_sees_every_active_plugin(register):
    seen = []
    register("First", ["a"], check_compatibility=lambda self, plugins: seen.extend(plugins))
    register("Second", ["b"])
    assert list(framework("a", "b").active_plugins.values()) == seen
