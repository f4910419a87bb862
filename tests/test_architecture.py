"""Imports run one way, as docs/architecture.md draws them."""

import ast
import graphlib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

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
STUBS = {
    name: stub for name, path in MODULES.items() if (stub := path.with_suffix(".pyi")).exists()
}


def public_names(package):
    """Each name in a package's stub, with the module that holds it or that it is."""
    for node in ast.parse(STUBS[package].read_text(encoding="utf-8")).body:
        for alias in node.names:
            assert alias.asname == alias.name, "type checkers take any other form as private"
            yield alias.name, f"{package}.{node.module or alias.name}"


def imports(module):
    """Every module that one imports: in its functions, under TYPE_CHECKING and in its stub too."""
    if module in STUBS:
        yield from (home for _, home in public_names(module))
    path = MODULES[module]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_no_module_imports_from_a_higher_level_or_from_jaxs_internals():
    for name in MODULES:
        for target in imports(name):
            assert not target.startswith("jax._src"), name
            if target.startswith("jaxemu.") and name != "jaxemu":
                assert LEVEL[target.split(".")[1]] <= LEVEL[name.split(".")[1]], (name, target)


def test_imports_form_no_cycle():
    graph = {name: set(imports(name)) & set(MODULES) for name in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_top_level_holds_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 6


@pytest.mark.parametrize("package", ["jaxemu", "jaxemu.cosmo", "jaxemu.covariance"])
def test_every_name_in_a_stub_is_public_and_resolves(package):
    module = importlib.import_module(package)
    homes = dict(public_names(package))
    assert sorted(homes) == module.__all__
    for name, home in homes.items():
        source = importlib.import_module(home)
        is_module = home == f"{package}.{name}"
        assert getattr(module, name) is (source if is_module else getattr(source, name))


def test_importing_the_package_loads_neither_jax_nor_numpy():
    code = "import sys, jaxemu.cosmo; sys.exit('jax' in sys.modules or 'numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
