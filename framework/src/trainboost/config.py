"""Reads the YAML file and cuts it into the sections that plugins ask for."""

import os
from collections.abc import Collection, Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from trainboost.errors import ConfigurationError, suggest

CONFIG_VARIABLE = "ACCELERATION_FRAMEWORK_CONFIG_FILE"

Section = dict[str, Any]
Source = str | os.PathLike[str] | Mapping[str, Any]


_MAX_BYTES, _MAX_LEVELS, _MAX_VALUES = 256 << 10, 32, 10_000


class _StrictLoader(yaml.SafeLoader):
    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._level = self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Limits the depth and size. An alias counts as its expansion: a few nested ones give billions of values."""
        mark, is_alias, before = self.peek_event().start_mark, self.check_event(yaml.AliasEvent), self._values
        if self._level == _MAX_LEVELS:
            raise yaml.MarkedYAMLError(problem=f"it is nested too deeply, over {_MAX_LEVELS} levels", problem_mark=mark)
        self._level += 1
        node: Any = super().compose_node(parent, index)
        self._level -= 1
        # A recursive alias has no size yet, and would expand for ever.
        self._values += self._sizes.get(node, _MAX_VALUES) if is_alias else 1
        self._sizes.setdefault(node, self._values - before)
        if self._values > _MAX_VALUES:
            problem = f"it has over {_MAX_VALUES:,} values once its aliases are expanded"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """PyYAML keeps the last of two equal keys, which would silently drop a section."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key '{key.value}' is repeated; keep one of them"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in the YAML file at `path`. No tag runs code, and a repeated key is an error."""
    try:
        with Path(path).open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise ConfigurationError(f"{path} is over {_MAX_BYTES >> 10} KiB, too large for a config. Check the path.")
        content = yaml.load(text, _StrictLoader)
    except OSError as error:
        raise ConfigurationError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigurationError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise ConfigurationError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return _as_section(content, str(path))


def read_sections(source: Source | None, known_paths: Collection[str], problems: list[str]) -> dict[str, Section]:
    """The sections that `source` holds under `plugins:`, by dotted path. Unknown keys are added to `problems`."""
    if source is None:
        source = os.environ.get(CONFIG_VARIABLE) or None
    if source is None:
        raise ConfigurationError(f"No configuration was given. Pass a path or a mapping, or set {CONFIG_VARIABLE}.")
    content = source if isinstance(source, Mapping) else read_yaml(source)
    strays = [key for key in content if key != "plugins"]
    problems += [f"Unknown top-level key '{key}'. Every section goes under 'plugins:'." for key in strays]
    return _find_sections(_as_section(content.get("plugins"), "'plugins'"), "", known_paths, problems)


def merge_sections(sections: Mapping[str, Section]) -> Section:
    """One plugin's sections as one mapping."""
    merged: Section = {}
    owners: dict[str, str] = {}
    for path, section in sections.items():
        for key, value in section.items():
            if key in owners:
                raise ConfigurationError(f"'{key}' is set under both '{owners[key]}' and '{path}'. Keep one of them.")
            merged[key], owners[key] = value, path
    return merged


def _find_sections(
    node: Section, prefix: str, known_paths: Collection[str], problems: list[str], inside_section: bool = False
) -> dict[str, Section]:
    known_keys = {path.removeprefix(prefix).split(".")[0] for path in known_paths if path.startswith(prefix)}
    found = {}
    for key, value in node.items():
        path = f"{prefix}{key}"
        if key in known_keys:
            child = _as_section(value, f"'{path}'")
            if path in known_paths:
                found[path] = child
            found |= _find_sections(child, f"{path}.", known_paths, problems, inside_section or path in known_paths)
        elif not inside_section:  # inside a section, the plugin checks its own keys
            misplaced = [known for known in known_paths if key in known.split(".")]
            hint = suggest(path, misplaced or [prefix + known for known in known_keys])
            problems.append(f"Unknown key '{path}' under 'plugins:'. {hint}")
    return found


def _as_section(value: object, where: str) -> Section:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ConfigurationError(
            f"{where} must hold a mapping (or {{}} for the defaults), not a {type(value).__name__}."
        )
    return dict(value)
