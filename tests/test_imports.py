"""Imports point one way, and two rules about what the source may name."""

import ast
import graphlib
import re

import pytest

from tests.support.paths import ROOT

PACKAGE = ROOT / "fastproto"
BASICS = ["arguments", "devices", "settings", "torch_internals"]
# What each part may import, beside itself and the basics. The longest name that fits a module is its part.
MAY_IMPORT = {
    **{name: [] for name in [*BASICS, "reference", "csrc", "data"]},
    "kernels": ["reference"],
    "backends": ["kernels"],
    "eager": ["reference"],
    "ops.core": ["backends", "eager"],
    "ops": ["backends", "eager", "ops.core", "reference"],
    "ops.layers": ["backends", "ops", "ops.core", "reference"],
    "models": ["data", "ops", "ops.core", "ops.layers"],
    "compat": ["models", "ops", "ops.layers"],
    "checkpoint": ["data", "models"],
    "scoring": ["checkpoint", "data", "models", "ops"],
    "classifier": ["checkpoint", "data", "models", "ops", "scoring"],
    "episodes": ["backends", "checkpoint", "classifier", "data", "models", "ops", "scoring"],
    "diagnostics": ["backends", "ops.core"],
    "api": ["backends", "ops", "reference"],
    "benchmarks": ["backends", "data", "eager", "ops.core"],
    "cli": [
        "api",
        "backends",
        "benchmarks",
        "checkpoint",
        "classifier",
        "data",
        "diagnostics",
        "episodes",
        "models",
        "scoring",
    ],
}
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path.read_text(
        encoding="utf-8"
    )
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or not path.name.startswith("__")
}


def imports_of(module):
    """The modules of the package that it imports at run time."""
    tree = ast.parse(SOURCES[module])
    tree.body = [node for node in tree.body if "TYPE_CHECKING" not in ast.dump(getattr(node, "test", ast.Pass()))]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names if prefix.startswith("fastproto") or not prefix):
                name = name.removeprefix("fastproto.")
                yield from [x for x in (name, name.rpartition(".")[0]) if x in SOURCES][:1]


def part_of(module):
    return max((part for part in MAY_IMPORT if f"{module}.".startswith(f"{part}.")), key=len)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_what_lies_below_it(part):
    modules = [module for module in SOURCES if part_of(module) == part]
    allowed = {part, *BASICS, *MAY_IMPORT[part]}
    assert modules
    assert [(module, name) for module in modules for name in imports_of(module) if part_of(name) not in allowed] == []


def test_no_modules_import_each_other():
    graph = {module: set(imports_of(module)) for module in SOURCES}
    assert "data.examples" in graph["data.reading"]
    graphlib.TopologicalSorter(graph).prepare()


def test_private_names_of_pytorch_stand_in_one_file():
    """Anything private is suspect, unless it is reached through `self`, or is a named tuple's or this package's."""
    own = {name for text in SOURCES.values() for name in re.findall(r"(?:def|class) (_\w+)", text)}
    allowed = own | {"_replace", "_make", "_hold", "_asdict"}
    found = set()
    for module, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            else:
                continue
            found |= {module for name in names if re.match("_[^_]", name) and name not in allowed}
    assert found == {"torch_internals"}


def test_only_the_command_line_names_flags_and_no_model_picks_a_back_end():
    for module, text in SOURCES.items():
        if part_of(module) not in ("cli", "arguments", "csrc", "kernels"):
            assert not re.search(r"(?<![\w-])--[a-z]", text), module
        if part_of(module) in ("models", "compat"):
            assert "runs_cpp" not in text, module
