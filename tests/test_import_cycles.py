"""No module of the product imports itself through others. import-linter's layers don't look inside a folder."""

from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_no_imports_form_a_cycle():
    """Imports inside functions, and under TYPE_CHECKING, count too."""
    grimp = pytest.importorskip("grimp")
    folders = (*ROOT.glob("*/src/trainboost*/"), *ROOT.glob("plugins/*/src/trainboost*/"))
    graph = grimp.build_graph(*(each.name for each in folders if (each / "__init__.py").exists()), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "trainboost.framework" in imports["trainboost.hosting"]
    TopologicalSorter(imports).prepare()  # its CycleError lists the modules
