"""`trainboost plugins`."""

import inspect
import json
import re
from importlib.metadata import requires
from typing import Any

from trainboost import InstalledPlugin, installed_plugins
from trainboost_cli.installing import install_line
from trainboost_kit.host.commands import Parser, importing


def run(argv: list[str]) -> int:
    parser = Parser("plugins", "List the installed plugins, their options, and the back ends that can run here.")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--schema", action="store_true", help="print a JSON Schema of the plugins' YAML file")
    flags = parser.parse_args(argv)
    with importing():
        plugins = installed_plugins()
    found = [_facts(plugin) for plugin in plugins]
    if flags.schema or flags.json:
        print(json.dumps(schema_of(plugins) if flags.schema else found, indent=2))
    else:
        print("\n\n".join(map(_describe, found)) or "No plugin is installed.", _installing(plugins), sep="\n\n")
    return 0


def schema_of(plugins: list[InstalledPlugin]) -> dict[str, Any]:
    def mapping() -> dict[str, Any]:
        return {"type": ["object", "null"], "properties": {}, "additionalProperties": False}

    root = {"$schema": "https://json-schema.org/draft/2020-12/schema", **mapping()}
    for found in plugins:
        if found.plugin is None or found.plugin.options_class is None:
            continue
        for path in found.configuration_paths:
            node: Any = root
            for key in ("plugins", *path.split(".")):
                node = node["properties"].setdefault(key, mapping())
            node["properties"] |= found.plugin.options_class.model_json_schema()["properties"]
    return root


def _installing(plugins: list[InstalledPlugin]) -> str:
    import torch

    needs = (line for line in requires("trainboost-cli") or () if line.startswith("trainboost-"))
    offered = sorted({re.split(r"[^\w-]", line)[0] for line in needs} - {"trainboost-cli", "trainboost-kit"})
    missing = [name for name in offered if name not in {each.package for each in plugins}]
    purpose = "To add the others" if missing else "To install these elsewhere"
    line = install_line(["trainboost", "trainboost-kit", "trainboost-cli", *(missing or offered)], torch.version.cuda)
    return f"{purpose}, for torch {torch.__version__}:\n  {line}"


def _facts(found: InstalledPlugin) -> dict[str, Any]:
    facts = {"package": found.package, "version": found.version, "sections": found.configuration_paths}
    if found.plugin is None:
        return {**facts, "error": found.error}
    fields = found.plugin.options_class.model_fields if found.plugin.options_class else {}
    return {
        "name": found.plugin.__name__,
        **facts,
        "summary": inspect.cleandoc(found.plugin.__doc__ or "").split("\n\n")[0],
        "options": {name: {"default": field.default, "help": field.description} for name, field in fields.items()},
        "backends": found.plugin.backends(),
    }


def _describe(facts: dict[str, Any]) -> str:
    if "error" in facts:
        return f"{facts['package']} {facts['version']} is broken\n  {facts['error']}"
    lines = [f"{facts['name']} ({facts['package']} {facts['version']})", facts["summary"]]
    lines.append(f"section: {facts['sections'][0]}")
    settings = {f"{name}: {json.dumps(option['default'])}": option["help"] for name, option in facts["options"].items()}
    lines += [f"  {setting:{max(map(len, settings))}}  # {text or ''}" for setting, text in settings.items()]
    lines += [f"{name} back end: {state}" for name, state in facts["backends"].items()]
    return "\n  ".join(filter(None, lines))
