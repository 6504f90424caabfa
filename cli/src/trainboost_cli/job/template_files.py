"""Finds the Jinja file that --chat_template_path names."""

from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path

from trainboost import ConfigurationError

SUFFIXES = (".jinja", ".j2")


def published_templates() -> dict[str, str]:
    """The path of each model's own template that TRL ships, by name. Its training variants aren't what is served."""
    found = {Path(each.name).stem: str(each) for each in files("trl").joinpath("chat_templates").iterdir()}
    return {name: path for name, path in found.items() if path.endswith(SUFFIXES) and not name.endswith("_training")}


def find_template(given: str | None, takes_models: bool = True) -> str | None:
    """A published template's name becomes its path. With `takes_models`, any other name is a model's."""
    if not given or (takes_models and Path(given).is_dir()):
        return given or None
    if given.endswith(SUFFIXES):
        if not Path(given).is_file():
            raise ConfigurationError(f"The chat template {given} doesn't exist. Check the path.")
        return given
    known = published_templates()
    name = given.lower().replace(".", "_").replace("-", "_")
    if path := known.get(name) or known.get(name.replace("_", "")):
        return path
    if takes_models and ("/" in given or not get_close_matches(name, known, 1, 0.8)):  # a few hub names have no owner
        return given
    names = ", ".join(get_close_matches(name, known, 4, 0.5) or ["qwen3", "qwen2_5"])
    raise ConfigurationError(
        f"--chat_template_path has no template {given}. Give a .jinja file, or the name of one of TRL's: {names}."
    )
