"""The names of the trainer's flags, read from its argument classes' source: importing those takes seconds."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_SOURCES = {
    "transformers": ("training_args",),
    "trl": ("trainer/base_config", "trainer/model_config", "trainer/{}_config", "scripts/utils", "scripts/{}"),
    "trainboost_cli": ("methods/{}",),
}
_NOT_FLAGS = "DatasetConfig"  # an entry of a mixture


@cache
def trainer_flags(method: str) -> list[str] | None:
    """None if a class has moved, so that some would be missing."""
    roots = {package: Path(spec.origin).parent for package in _SOURCES if (spec := find_spec(package)) and spec.origin}
    paths = [root / f"{name.format(method)}.py" for package, root in roots.items() for name in _SOURCES[package]]
    classes = {
        node.name.lower(): node
        for path in filter(Path.is_file, paths)
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and node.decorator_list and node.name != _NOT_FLAGS
    }
    bases = {ast.unparse(base).lower() for node in classes.values() for base in node.bases}
    if not {f"{method}config", "modelconfig", "scriptarguments", "datasetmixtureconfig", *bases} <= classes.keys():
        return None
    fields = (each for node in classes.values() for each in node.body if isinstance(each, ast.AnnAssign))
    return list(dict.fromkeys([*(ast.unparse(each.target) for each in fields), "chat_template_path"]))
