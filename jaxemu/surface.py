"""A sum of emulators on one grid, as a smooth function of the grid's two coordinates."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu.alignment import Axis
from jaxemu.emulator import Emulator
from jaxemu.io.stored import Stored
from jaxemu.layer import Layer
from jaxemu.precision import einsum, matmul
from jaxemu.prediction import Prediction

Values = Mapping[str, Any]

# Up to this many rows, interpolating the basis costs less than building the whole grid.
_FEW_ROWS = 2


class Spread(NamedTuple):
    """An error: `vectors` times independent normal `amplitudes`, and an `independent` part."""

    amplitudes: Float[Array, " r"]
    vectors: Float[Array, "r rows columns"]
    independent: Float[Array, "rows columns"]

    def around(self, mean: Array, relative: bool) -> Prediction:
        """The prediction with this error, in the shape of `mean`."""
        vectors = self.vectors.reshape(len(self.vectors), *mean.shape)
        own = self.independent.reshape(mean.shape)
        return Prediction.of(mean, self.amplitudes, vectors, own, relative)


class Surface(Stored, kind="surface"):
    """The summed, transformed outputs of `emulators`, at any (t, x).

    Each emulator takes the inputs that its own space names, and gives the values at the nodes of
    `rows` and `columns`. An axis that is None is not interpolated. Methods take one point's
    `values` by name, and x with one row for each t or one for all.
    """

    emulators: tuple[Emulator, ...]
    rows: Axis | None
    columns: Axis | None
    # B-spline coefficients of each emulator: its mean, its basis, its tail and its rest.
    tables: tuple[tuple[Float[np.ndarray, "_parts rows columns"], ...], ...]

    @classmethod
    def of(
        cls, emulators: Sequence[Emulator], rows: Axis | None = None, columns: Axis | None = None
    ) -> "Surface":
        """The surface of emulators whose outputs have one shape, (..., columns)."""
        return cls(tuple(emulators), rows, columns, ()).restore()

    def compact(self) -> "Surface":
        return dataclasses.replace(self, tables=())

    def restore(self) -> "Surface":
        return dataclasses.replace(self, tables=tuple(map(self._tables, self.emulators)))

    def __call__(
        self, values: Values, t: Float[Array, " rows"], x: Float[Array, "#rows columns"]
    ) -> Float[Array, "rows columns"]:
        mixing = self._mixing(values, t)
        early = len(t) <= _FEW_ROWS and (self.rows is None or self.rows.alignment is None)
        total: Any = 0.0
        for emulator, (mean, basis, *_) in zip(self.emulators, self.tables, strict=True):
            if early:
                mean, basis = _mix(mixing, mean), _mix(mixing, basis)
            layers = emulator.layers
            weights = jnp.concatenate([own.weights(_inputs(own, values)) for own in layers])
            total += mean[0] + matmul(weights, basis.reshape(len(basis), -1)).reshape(mean[0].shape)
        return self._across(values, total if early else _mix(mixing, total), x)

    def spread(
        self, values: Values, t: Float[Array, " rows"], x: Float[Array, "#rows columns"]
    ) -> Spread:
        """The error of a call. Those of the emulators are independent of each other."""
        amplitudes, vectors = [], []
        for emulator, (_, basis, tail, _) in zip(self.emulators, self.tables, strict=True):
            for layer in emulator.layers:
                amplitudes.append(
                    layer.amplitudes(_inputs(layer, values))[: len(layer.basis.vectors)]
                )
            amplitudes.append(jnp.ones(len(tail)))
            vectors += [basis, tail]
        stacked = jnp.concatenate([*(table[3] for table in self.tables), *vectors])
        stacked = self._across(values, _mix(self._mixing(values, t), stacked), x)
        rests, count = stacked[: len(self.tables)], len(self.tables)
        independent = jnp.sqrt((rests**2).sum(0) + 1e-30)
        return Spread(jnp.concatenate(amplitudes), stacked[count:], independent)

    def first(self, count: int) -> "Surface":
        """The sum of the first `count` emulators."""
        return Surface(self.emulators[:count], self.rows, self.columns, self.tables[:count])

    def at_rows(self, t: Float[np.ndarray, " rows"]) -> "Surface":
        """The same function, faster, for these `t` alone. It is not for saving."""
        if (
            self.rows is None
            or self.rows.alignment is not None
            or len(t) > len(self.rows.spline.nodes)
        ):
            return self
        mixing = self.rows.spline.matrix(t)
        tables = tuple(tuple(mixing @ table for table in own) for own in self.tables)
        return Surface(self.emulators, None, self.columns, tables)

    def _tables(self, emulator: Emulator) -> tuple[np.ndarray, ...]:
        basis, layers = emulator.basis, emulator.layers
        tail = np.vstack([layer.tail for layer in layers])
        rest = np.hypot.reduce([layer.rest for layer in layers])
        table = np.vstack([basis.mean, basis.vectors, tail, rest], dtype=float)
        table = table.reshape(len(table), -1, *(emulator.shape[-1:] or (1,)))
        for index, axis in ((1, self.rows), (2, self.columns)):
            table = table if axis is None else axis.spline.coefficients(table, index)
        return tuple(np.split(np.ascontiguousarray(table), [1, 1 + len(basis.vectors), -1]))

    def _mixing(self, values: Values, t: Array) -> Array | None:
        return None if self.rows is None else self.rows.spline.matrix(self.rows.place(values, t))

    def _across(self, values: Values, coefficients: Array, x: Array) -> Array:
        if self.columns is None:
            return coefficients
        return self.columns.spline(coefficients, self.columns.place(values, x))


def _mix(mixing: Array | None, table: Any) -> Array:
    if mixing is None:
        return table
    if len(mixing) <= _FEW_ROWS:  # a product would first transpose the whole table
        rank = table.ndim - 2
        terms = (
            mixing[(None,) * rank][..., i, None] * table[..., i, None, :]
            for i in range(table.shape[-2])
        )
        return sum(terms, jnp.zeros(()))
    return einsum("tr,...rc->...tc", mixing, table)


def _inputs(layer: Layer, values: Values) -> Array:
    return jnp.stack([values[name] for name in layer.space.names])


def combined(spreads: Sequence[Spread]) -> Spread:
    """The error of a sum of independent terms."""
    amplitudes, vectors, independent = zip(*spreads, strict=True)
    own = jnp.sqrt((jnp.stack(independent) ** 2).sum(0))
    return Spread(jnp.concatenate(amplitudes), jnp.concatenate(vectors), own)
