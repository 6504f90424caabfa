"""`trainboost plugins`."""

import inspect
import json
from typing import Any

from trainboost import InstalledPlugin, installed_plugins
from trainboost.commands import Parser


def run(argv: list[str]) -> int:
    parser = Parser("plugins", "List the installed plugins, their options, and the back ends that can run here.")
    parser.add_argument("--json", action="store_true", help="print JSON")
    as_json = parser.parse_args(argv).json
    found = [_facts(plugin) for plugin in installed_plugins()]
    print(json.dumps(found, indent=2) if as_json else "\n\n".join(map(_describe, found)) or "No plugin is installed.")
    return 0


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
