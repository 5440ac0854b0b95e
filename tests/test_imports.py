import ast

import pytest
from support import ROOT

# Each may import those after it.
LAYERS = [
    "cli",
    "jobs",
    "client",
    "teradata",
    "admin",
    "placement",
    "readers",
    "db",
    "engine",
    "checks",
    "errors",
    "harmless",
    "resources",
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == 0:
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("stoperator."))


@pytest.mark.parametrize("layer", [*LAYERS[:-4], "guest"])
def test_imports_go_downwards(layer):
    allowed = set() if layer == "guest" else {*LAYERS[LAYERS.index(layer) :], "guest"}
    paths = list((ROOT / "stoperator" / layer).rglob("*.py"))
    assert paths
    assert [(path.name, part) for path in paths for part in imported_parts(path) if part not in allowed] == []
