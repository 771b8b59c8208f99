"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fastproto"
# Each may import those before it.
ORDER = "devices reference layer_reference csrc kernels backends ops data models compat episodes info check cli".split()  # noqa: SIM905
BARRED = {"data": set(ORDER) - {"data"}, "models": set(ORDER) - {"devices", "ops", "models"}}


def imported(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if "TYPE_CHECKING" not in ast.dump(getattr(node, "test", ast.Pass()))]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "fastproto" and name[1:] and name[1] in ORDER)


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_nothing_above_it(part):
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    barred = set(ORDER[ORDER.index(part) + 1 :]) | BARRED.get(part, set())
    assert paths
    assert [(path.name, name) for path in paths for name in imported(path) if name in barred] == []
