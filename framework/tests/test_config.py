import pytest

from trainboost import AccelerationFramework, ConfigurationError, MissingPackageError, discovery, read_yaml
from trainboost.options import Options


def test_a_file_a_mapping_and_the_environment_agree(register, tmp_path, monkeypatch):
    register("Mine", ["a.b.c"])
    path = tmp_path / "accel.yaml"
    path.write_text("plugins:\n  a:\n    b:\n      c: {size: 3}\n")
    monkeypatch.setenv("ACCELERATION_FRAMEWORK_CONFIG_FILE", str(path))
    for source in (path, str(path), {"plugins": {"a": {"b": {"c": {"size": 3}}}}}, None):
        assert AccelerationFramework(source).active_plugins["Mine"].configurations == {"size": 3}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(register, tmp_path, encoding):
    register("Mine", ["a"])
    (tmp_path / "a.yaml").write_bytes("plugins:\r\n  a: {name: é}\r\n".encode(encoding))
    assert AccelerationFramework(tmp_path / "a.yaml").active_plugins["Mine"].configurations == {"name": "é"}


@pytest.mark.parametrize("empty", [None, {}])
def test_only_a_plugins_own_section_turns_it_on(register, empty):
    register("First", ["a.first"])
    register("Second", ["a.second"])
    assert list(AccelerationFramework({"plugins": {"a": {"first": empty}}}).active_plugins) == ["First"]


def test_sections_merge_and_a_clash_names_both(register):
    register("Mine", ["a", "b"])
    merged = AccelerationFramework({"plugins": {"a": {"x": 1}, "b": {"y": 2}}})
    assert merged.active_plugins["Mine"].configurations == {"x": 1, "y": 2}
    with pytest.raises(ConfigurationError, match="'x' is set under both 'a' and 'b'"):
        AccelerationFramework({"plugins": {"a": {"x": 1}, "b": {"x": 2}}})


def test_plugins_may_share_or_nest_paths(register):
    register("Outer", ["a"])
    register("Inner", ["a.b"])
    register("Twin", ["a.b"])
    plugins = AccelerationFramework({"plugins": {"a": {"own": 1, "b": {"x": 2}}}}).active_plugins
    assert plugins["Outer"].configurations["own"] == 1
    assert plugins["Inner"].configurations == plugins["Twin"].configurations == {"x": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "No plugins could be configured"),
        ("plugins: {training: {}}", "No plugins could be configured"),
        ("plugin: {}", "Unknown top-level key 'plugin'"),
        ("plugins: {trainig: {}}", "Did you mean 'training'"),
        ("plugins: {training: {fused_ops: {}}}", "Did you mean 'training.fused_ops_and_kernels'"),
        ("plugins: {padding_free: {}}", "Did you mean 'training.attention.padding_free'"),
        ("plugins: {training: [1]}", "'training' must hold a mapping"),
        ("plugins: {training: {fused_ops_and_kernels: false}}", "must hold a mapping"),
        ("- plugins", "must hold a mapping"),
        ("plugins:\n  training: {}\n  training: {}", "line 3.*'training' is repeated"),
        ("plugins: {training: {", "not valid YAML"),
        ("plugins: !!python/name:os.getcwd", "not valid YAML"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_files_name_the_cause(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigurationError, match=message):
        AccelerationFramework(tmp_path / "a.yaml")


def test_a_missing_file_or_none_at_all_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match=r"Can't read .*gone\.yaml"):
        AccelerationFramework(tmp_path / "gone.yaml")
    with pytest.raises(ConfigurationError, match="ACCELERATION_FRAMEWORK_CONFIG_FILE"):
        AccelerationFramework()


def test_a_section_whose_package_is_missing_names_it(monkeypatch):
    monkeypatch.setitem(discovery._PACKAGE_HINTS, "far.away", "trainboost-far")
    with pytest.raises(MissingPackageError, match="needs the package trainboost-far"):
        AccelerationFramework({"plugins": {"far": {"away": {}}}})


@pytest.mark.parametrize(
    ("section", "message"),
    [({"sise": 1}, "In 'a': Unknown key 'sise'. Did you mean 'size'"), ({"size": "big"}, "Bad value for 'size'")],
)
def test_bad_options_name_their_section_and_key(register, section, message):
    class Sized(Options):
        size: int = 1

    register("Mine", ["a"], __init__=lambda self, section: setattr(self, "options", Sized.parse(section)))
    with pytest.raises(ConfigurationError, match=message):
        AccelerationFramework({"plugins": {"a": section}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\n" + "#" * 300_000, "over 256 KiB"),
        ("a: " + "[" * 33 + "]" * 33, "over 32 levels"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "over 10,000 values"),
        ("a: &a [*a]", "over 10,000 values"),
    ],
    ids=["size", "nesting", "aliases", "a cycle"],
)
def test_yaml_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigurationError, match=message):
        read_yaml(tmp_path / "a.yaml")


def test_aliases_within_the_limits_work(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &shared {x: 1}\nb: {<<: *shared, y: 2}")
    assert read_yaml(tmp_path / "a.yaml")["b"] == {"x": 1, "y": 2}
