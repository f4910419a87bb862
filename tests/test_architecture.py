"""Imports run one way, as docs/architecture.md draws them."""

import ast
import graphlib
from pathlib import Path

import jaxemu

PACKAGE = Path(jaxemu.__file__).parent
LEVELS = [
    "_jax core",
    "numerics basis",
    "gp",
    "emulator batch",
    "fitting tables",
    "design campaign covariance analysis inference",
    "cosmo",
    "loading",
    "adapters report cli __main__",
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names.split()}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(path):
    """Every module that a file imports, inside its functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_no_module_imports_from_a_higher_level_or_from_jaxs_internals():
    for name, path in MODULES.items():
        for target in imports(path):
            assert not target.startswith("jax._src"), name
            if target.startswith("jaxemu.") and name != "jaxemu":
                assert LEVEL[target.split(".")[1]] <= LEVEL[name.split(".")[1]], (name, target)


def test_imports_form_no_cycle():
    graph = {name: set(imports(path)) & set(MODULES) for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_top_level_holds_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 6


def test_every_public_name_resolves():
    for package in (jaxemu, jaxemu.cosmo):
        assert all(getattr(package, name) for name in package.__all__)
