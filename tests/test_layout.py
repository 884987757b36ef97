"""The package's imports run one way, down its layers."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "bayes_mmtr"
LAYERS = (
    "__main__ cli estimators report plots results inference preprocessing data datasets simulation model montecarlo "
    "linalg runtime"
)
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def list_imports(path):
    """Return the package's modules that a file names, in functions too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            found |= {name if (name := f"{node.module}.{a.name}") in MODULES else node.module for a in node.names}
    return found & MODULES.keys()


GRAPH = {name: list_imports(path) for name, path in MODULES.items()}


def test_there_is_no_import_cycle():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_each_layer_imports_only_from_those_below():
    order = ["", *LAYERS.split()]

    def get_depth(module):
        return order.index([*module.split("."), ""][1])

    assert [(module, used) for module in GRAPH for used in GRAPH[module] if get_depth(used) < get_depth(module)] == []


def test_few_modules_are_at_the_top_level():
    assert len(list(PACKAGE.glob("*.py"))) <= 4
