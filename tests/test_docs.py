"""The manual against the code."""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from trainboost import installed_plugins
from trainboost_cli.commands.plugins import schema_of
from trainboost_cli.installing import CUDA_VERSIONS
from trainboost_cli.job.arguments import trl_parser
from trainboost_cli.main import main
from trainboost_cli.methods import SUMMARIES
from trainboost_kit.host.commands import Parser
from trainboost_kit.testing.models import tiny_model, tiny_tokenizer

ROOT = Path(__file__).parent.parent
PAGES = sorted(path for pattern in ("*.md", "*/*.md", "plugins/*/*.md") for path in ROOT.glob(pattern))
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def links(page):
    """The path and the anchor of each link within the repository."""
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


def commands(page):
    """The words of each `trainboost` command that the page shows."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("trainboost ")]


def each_page_with(find):
    return pytest.mark.parametrize("page", [*filter(find, PAGES)], ids=lambda page: str(page.relative_to(ROOT)))


def offered_plugins():
    extras = str(tomllib.loads((ROOT / "cli/pyproject.toml").read_text())["project"]["optional-dependencies"])
    return [plugin for plugin in installed_plugins() if plugin.package in extras]


def test_there_are_links_and_flags_to_check():
    for name in ("README.md", "CONTRIBUTING.md", "devtools/README.md", "docs/commands.md", "docs/tutorial.md"):
        assert ROOT / name in PAGES
        assert any(anchor for _, anchor in links(ROOT / name)), name
    for name in ("README.md", "docs/commands.md", "docs/tutorial.md"):
        assert any(word.startswith("--") for words in commands(ROOT / name) for word in words), name


@each_page_with(links)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


@each_page_with(commands)
def test_commands_have_the_flags_that_they_are_shown_with(page, monkeypatch):
    def give_flags(parser, *args):
        raise argparse.ArgumentTypeError(parser._option_string_actions)

    monkeypatch.setattr(Parser, "parse_known_args", give_flags)
    monkeypatch.setenv("TRAINBOOST_DEBUG", "1")
    for _, name, *words in commands(page):
        with pytest.raises(argparse.ArgumentTypeError) as found:
            main([name])
        known = {*found.value.args[0]}
        if "--help_all" in known:
            known |= {*trl_parser(name if name in SUMMARIES else "sft")._option_string_actions}
        assert {word for word in words if word.startswith("--")} <= known


def test_the_schema_and_the_reference_are_those_of_the_option_models():
    schema = schema_of(offered_plugins())
    assert json.loads((ROOT / "docs/schema.json").read_text()) == schema, "write `trainboost plugins --schema` to it"
    (reference,) = map(yaml.safe_load, blocks(ROOT / "docs/configuration.md", "yaml"))
    page = (ROOT / "docs/configuration.md").read_text()
    with_options = [each for each in offered_plugins() if each.plugin.options_class]
    assert with_options
    for plugin in with_options:
        section = reference["plugins"]
        for key in plugin.configuration_paths[0].split("."):
            section = section[key]
        defaults = plugin.plugin.options_class().model_dump(mode="json")
        assert all(defaults[name] == value for name, value in section.items())
        assert all(name in page for name in defaults)


def test_the_command_knows_the_variants_that_are_built():
    variants = tomllib.loads((ROOT / "wheels/matrix.toml").read_text())
    assert {name: each["cuda"] for name, each in variants.items()} == {
        f"cu{major}{minor}": f"{major}.{minor}" for major, minor in CUDA_VERSIONS
    }


def test_every_dependency_is_listed_with_its_licence():
    page = (ROOT / "docs/install.md").read_text()
    paths = {*ROOT.glob("*/pyproject.toml"), *ROOT.glob("plugins/*/pyproject.toml")}
    assert ROOT / "cli/pyproject.toml" in paths
    for path in paths:
        project = tomllib.loads(path.read_text())["project"]
        extras = [each for group in project.get("optional-dependencies", {}).values() for each in group]
        for name in (re.match(r"[\w-]+", each)[0] for each in (*project["dependencies"], *extras)):
            assert name.startswith("trainboost") or re.search(rf"^\|[^|]*\b{name}\b", page, re.MULTILINE), name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["docs/configuration.md", "docs/streaming.md", "CONTRIBUTING.md"])
def test_the_python_examples_run_on_a_tiny_model(tmp_path, name):
    for part in (tiny_model(vocab_size=7000), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    for folder in ("configs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    program = re.sub(r"HuggingFaceTB/[\w.-]+", "model", "\n".join(blocks(ROOT / name, "python")))
    assert "trainboost" in program
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
