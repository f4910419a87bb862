"""Immutable pytrees, and their conversion to and from a JSON description and plain arrays."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import numpy as np

_Class = TypeVar("_Class", bound=type)
_Node = TypeVar("_Node")

# Only classes declared here can come out of a file.
_CLASSES: dict[str, type] = {}
_KINDS: dict[type, str] = {}


def storable(kind: str) -> Callable[[_Class], _Class]:
    """Declare a dataclass as a part of model files, under a name that outlives the class's."""

    def declare(cls: _Class) -> _Class:
        _CLASSES[kind] = cls
        _KINDS[cls] = kind
        return cls

    return declare


class Node(eqx.Module):
    """An immutable pytree that compares by identity.

    `jax.jit` therefore takes it, or one of its methods, like any function.
    """

    __hash__ = object.__hash__
    # Equinox would wrap each method in a pytree on every access, which costs more than a call.
    __getattribute__ = object.__getattribute__

    def __eq__(self, other: object) -> bool:
        return self is other

    @property
    def needs_float64(self) -> bool:
        """Whether rounding its parameters to float32 would change its answers."""
        return False


def nodes_in(tree: Any, kind: type[_Node]) -> list[_Node]:
    """Every node of one kind, anywhere inside a model."""
    found = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in found if isinstance(node, kind)]


class Stored(Node):
    """A node that can be saved in a model file: `class Part(Stored, kind="part")`."""

    def __init_subclass__(cls, kind: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if kind is not None:
            storable(kind)(cls)

    def compact(self) -> Self:
        """What goes into a file; a part may leave out what `restore` can recompute."""
        return self

    def restore(self) -> Self:
        """The part as it was before `compact`."""
        return self


@jax.tree_util.register_static
class Info(Mapping[str, Any]):
    """A read-only record of JSON values: how a model was fitted, its scores and its credits."""

    def __init__(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._text = json.dumps({**(values or {}), **more}, default=_plain)

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._text)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(json.loads(self._text))

    def __len__(self) -> int:
        return len(json.loads(self._text))

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return self._text == other._text if isinstance(other, Info) else super().__eq__(other)

    def __repr__(self) -> str:
        return f"Info({self._text})"


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value.tolist()


def encode(node: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """The JSON description of `node`; its arrays go into `arrays`, named by their place."""
    if isinstance(node, np.ndarray | jax.Array):
        arrays[path] = np.asarray(node)
        return {"array": path, "shape": list(node.shape)}
    if isinstance(node, Info):
        return {"info": dict(node)}
    if isinstance(node, tuple | list):
        return [encode(item, f"{path}.{i}", arrays) for i, item in enumerate(node)]
    if type(node) in _KINDS:
        part = node.compact() if isinstance(node, Stored) else node
        names = [field.name for field in dataclasses.fields(part)]
        fields = {name: encode(getattr(part, name), f"{path}.{name}", arrays) for name in names}
        return {"kind": _KINDS[type(node)], "fields": fields}
    if node is None or isinstance(node, str | int | float | np.generic):
        return node.item() if isinstance(node, np.generic) else node
    raise ValueError(
        f"Cannot save {path}: a {type(node).__name__} is not plain data. Save the models that it "
        "was made from."
    )


def decode(description: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `encode`."""
    match description:
        case list():
            return tuple(decode(item, arrays) for item in description)
        case {"array": name, "shape": shape}:
            if name not in arrays or list(arrays[name].shape) != shape:
                raise ValueError(f"the array {name} is missing or has the wrong shape")
            if arrays[name].dtype.kind not in "biuf" or np.isnan(arrays[name]).any():
                raise ValueError(f"the array {name} holds values that are not numbers")
            arrays[name].flags.writeable = False
            return arrays[name]
        case {"info": values}:
            return Info(values)
        case {"kind": kind, "fields": fields}:
            return _decode_part(kind, fields, arrays)
        case dict():
            raise ValueError(f"the header has an unknown entry with keys {list(description)}")
    return description


def _decode_part(kind: str, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Any:
    if kind not in _CLASSES:
        raise ValueError(f"it holds a part of unknown kind {kind!r}")
    part: Any = object.__new__(_CLASSES[kind])
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(part)}:
        raise ValueError(f"its {kind} has the unknown field {min(unknown)!r}")
    for field in dataclasses.fields(part):
        description = fields.get(field.name) if field.default is None else fields[field.name]
        object.__setattr__(part, field.name, decode(description, arrays))
    return part.restore() if isinstance(part, Stored) else part
