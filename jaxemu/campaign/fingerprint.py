"""What tells one simulator from another: a short digest of each of its parts, by name.

A function's parts are its code and the values that it reads, followed through the user's own
functions, classes and modules. Installed libraries count by name only. A pickle would not do: it
holds paths and line numbers, and of an imported function it holds only the name.

Campaign folders store the parts' names and digests. Changing either stops them from resuming.
"""

import ast
import copyreg
import dataclasses
import dis
import hashlib
import importlib.util
import inspect
import random
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

Fingerprint = dict[str, str]

VALUE = "the value of "  # begins the name of each part that a running function could alter

_LIBRARIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
_HASHED_BYTES = 2**26  # initial conditions may run to terabytes
_DEEPEST = 40  # well inside Python's limit on recursion
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return digest(path.stat().st_size, hashlib.sha256(file.read(_HASHED_BYTES)).digest())


def function_fingerprint(function: object) -> Fingerprint:
    walk = _Walk()
    whole = walk.digest(function)
    return {"the function": whole, **walk.parts}


class _Walk:
    """Follows all that a function refers to, and gathers what has a name in `parts`."""

    def __init__(self) -> None:
        self.parts: Fingerprint = {}
        self._seen: dict[int, tuple[object, str]] = {}  # holding an object keeps its id unique
        self._definitions: dict[str, dict[str, str]] = {}
        self._depth = 0

    def digest(self, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.tolist()
        if isinstance(value, _PLAIN):
            return digest(value)
        if id(value) not in self._seen and self._depth < _DEEPEST:
            self._seen[id(value)] = (value, "itself")
            self._depth += 1
            self._seen[id(value)] = (value, digest(self._describe(value)))
            self._depth -= 1
        return self._seen.get(id(value), (value, "too deep"))[1]

    def _describe(self, value: Any) -> object:
        """A value's content, in a form whose `repr` is the same in every process."""
        if isinstance(value, np.memmap):
            return value.shape, self.digest(np.array(value.flat[: _HASHED_BYTES // value.itemsize]))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            content = hashlib.sha256(np.asarray(value).tobytes()).digest()
            return value.shape, value.dtype.str, content, str(getattr(value, "unit", ""))
        if isinstance(value, dict):
            return sorted((self.digest(key), self.digest(item)) for key, item in value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if isinstance(value, list | tuple):
            return [self.digest(item) for item in (type(value), *value)]
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, Path):
            return str(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType) and _is_own(value.__code__.co_filename):
            return self._function(value)
        return self._object(value)

    def _object(self, value: Any) -> object:
        if isinstance(value, MethodType):
            return self.digest((value.__func__, value.__self__))
        if isinstance(value, partial):
            return self.digest((value.func, value.args)), self._name(value.keywords)
        if isinstance(value, property):
            return self.digest(value.fget)
        if isinstance(value, cached_property):
            return self.digest(value.func)
        if inspect.getattr_static(value, "__wrapped__", None):  # by jax.jit or a cache, say
            return self.digest(value.__wrapped__)
        if isinstance(value, FunctionType):
            return value.__name__, self._name(_closure(value))
        kind = self.digest(type(value))
        if isinstance(value, _RANDOM):
            return kind
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            return kind, self._name({name: getattr(value, name, None) for name in names})
        if _is_own_class(type(value)):
            with suppress(AttributeError):  # a class with slots has no dictionary
                return kind, self._name(object.__getattribute__(value, "__dict__"))
        return kind, self.digest(_pickled_state(value))

    def _class(self, kind: type) -> object:
        members: dict[str, object] = {}
        for base in filter(_is_own_class, reversed(kind.__mro__)):
            members |= {
                name: member
                for name, member in vars(base).items()
                if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
            }
        return kind.__name__, self._name(members)

    def _function(self, function: FunctionType) -> object:
        self.parts["the version of Python"] = digest(sys.version_info[:2])  # it sets the bytecode
        steps = list(_instructions(function.__code__))
        names = sorted({name for _, name in steps if isinstance(name, str)})
        read = {name for step, name in steps if step in ("LOAD_GLOBAL", "LOAD_NAME")}
        values = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
        values |= _closure(function)
        self._name(values)
        self._note_source(function.__globals__, [function.__qualname__.split(".")[0], *read])
        self._follow_modules(values, names, visited=set())
        for step, name in steps:
            if step == "IMPORT_NAME":
                self._note_import(name)
        code = [(step, self.digest(argument)) for step, argument in steps]
        return code, self._name(_defaults(function))

    def _name(self, values: Mapping[str, object]) -> list[str]:
        """Make each value a part of its own, so that a refusal can name the one that changed."""
        for name in sorted(values):
            content = self.digest(values[name])
            self.parts[VALUE + name] = digest(self.parts.get(VALUE + name), content)
        return sorted(values)

    def _follow_modules(
        self, values: Mapping[str, object], names: list[str], visited: set[ModuleType]
    ) -> None:
        """Include values such as `settings.n_bins`, where `settings` is a user's module."""
        for _, module in sorted(values.items()):
            if isinstance(module, ModuleType) and _is_own_module(module) and module not in visited:
                used = {name: vars(module)[name] for name in names if name in vars(module)}
                self._note_source(vars(module), self._name(used))
                self._follow_modules(used, names, visited | {module})

    def _note_source(self, namespace: Mapping[str, Any], names: list[str]) -> None:
        """Digest the source of these names as it is on disk, which is what a new worker imports."""
        file = namespace.get("__file__")
        if file and namespace.get("__name__") != "__main__":
            if file not in self._definitions:
                self._definitions[file] = _definitions(Path(file))
            for name in sorted(self._definitions[file].keys() & names):
                self.parts[f"{name} in {Path(file).name}"] = self._definitions[file][name]

    def _note_import(self, name: str) -> None:
        """Digest the whole file of a user's module that the function imports as it runs."""
        package, *inner = name.split(".")
        with suppress(ImportError, ValueError, OSError):
            found = importlib.util.find_spec(package)
            if found and found.has_location and found.origin and _is_own(found.origin):
                file = Path(found.origin)
                file = file.parent.joinpath(*inner).with_suffix(".py") if inner else file
                self.parts[f"the module {name}"] = file_digest(file)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """The bytecode with that of inner functions. It holds no comments or docstrings."""
    yield "arguments", code.co_varnames[: code.co_argcount]
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            yield step.opname, step.argval


def _defaults(function: FunctionType) -> dict[str, object]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def _closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            values[name] = cell.cell_contents
    return values


def _pickled_state(value: Any) -> object:
    """What a library's object would be rebuilt from, such as a spline's knots."""
    try:
        registered = copyreg.dispatch_table.get(type(value))  # as NumPy's functions are
        recipe = registered(value) if registered else value.__reduce_ex__(4)
    except Exception:  # an open file or a lock has no such state
        return None
    if isinstance(recipe, str):
        return recipe
    return [list(part) if isinstance(part, Iterator) else part for part in recipe[1:]]


def _definitions(file: Path) -> dict[str, str]:
    """A digest of the statement that defines each of a module's names."""
    try:
        module = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # a compiled module
        return {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:]
    found = {}
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found[statement.name] = digest(ast.dump(statement))
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    found[node.id] = digest(ast.dump(statement))
    return found


def _is_own(file: str) -> bool:
    """Whether code is the user's, and not an installed library's."""
    path = Path(file)
    installed = file.startswith("<frozen") or {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or any(map(path.is_relative_to, _LIBRARIES)))


def _is_own_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return module.__name__ == "__main__" or bool(file and _is_own(file))


def _is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is not None and _is_own_module(module)
