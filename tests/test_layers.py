"""Imports point down the layers of `docs/architecture.md`."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "jaxmap"
# From the top down. Those on one line do not import each other.
LAYERS = [
    ("estimators", "xarray", "tables"),
    ("__init__",),
    ("_storage", "_labelled"),
    ("_streaming",),
    ("_api",),
    ("_tuning", "_posterior"),
    ("_solvers",),
    ("core",),
    ("_data",),
    ("_model",),
    ("_linalg",),
    ("_batching",),
    ("_eager", "_pytree"),
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imported_parts(source):
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for package, part, *_ in (f"{name}.__init__".split(".") for name in names):
            if package == "jaxmap":
                yield part if part in DEPTH else "__init__"


@pytest.mark.parametrize("part", DEPTH)
def test_a_layer_imports_only_from_below(part):
    files = [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(f"{part}.py")]
    assert files
    for file in files:
        for other in set(imported_parts(file.read_text())) - {part}:
            assert DEPTH[other] > DEPTH[part], f"{file.relative_to(PACKAGE)} imports {other}"


def test_every_module_has_a_layer():
    parts = {file.relative_to(PACKAGE).parts[0] for file in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == DEPTH.keys()
