"""A sum of emulators on one grid, as a smooth function of the grid's two coordinates."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import joined, stack_columns
from jaxemu.core.prediction import Prediction, in_quadrature, safe_sqrt, unit_of
from jaxemu.core.stored import Stored
from jaxemu.emulator.alignment import Axis
from jaxemu.emulator.emulator import Emulator
from jaxemu.emulator.layer import Layer

Values = Mapping[str, Any]


class _Tables(NamedTuple):
    """The B-spline coefficients of each layer's mean and basis, its tail and its rest."""

    basis: Float[np.ndarray, "weights rows columns"]
    tail: Float[np.ndarray, "t rows columns"]
    rest: Float[np.ndarray, "layers rows columns"]


class _FixedAxis(Axis):
    """An axis that is only ever asked for the points that `matrix` gives."""

    matrix: Float[np.ndarray, "nodes points"] = eqx.field(kw_only=True)


class Surface(Stored, kind="surface"):
    """The summed, transformed outputs of `emulators`, at any (t, x).

    Each emulator takes the inputs that its own space names, and gives the values at the nodes of
    `rows` and `columns`. An axis that is None is not interpolated. Methods take one point's
    `values` by name, and x with one row for each t or one for all.
    """

    emulators: tuple[Emulator, ...]
    rows: Axis | None
    columns: Axis | None
    tables: Any  # _Tables, which a file leaves out

    @classmethod
    def of(
        cls, emulators: Sequence[Emulator], rows: Axis | None = None, columns: Axis | None = None
    ) -> "Surface":
        """The surface of emulators whose outputs have one shape, (..., columns)."""
        return cls(tuple(emulators), rows, columns, ()).restore()

    def compact(self) -> "Surface":
        return dataclasses.replace(self, tables=())

    def restore(self) -> "Surface":
        layers = self.layers
        basis = np.vstack([rows for own in layers for rows in (own.basis.mean, own.basis.vectors)])
        flat = np.vstack([basis, *(own.tail for own in layers), *(own.rest for own in layers)])
        tables = np.split(self._coefficients(flat), [len(basis), len(flat) - len(layers)])
        return dataclasses.replace(self, tables=_Tables(*tables))

    @property
    def layers(self) -> list[Layer]:
        """Those of every emulator, in order."""
        return [layer for emulator in self.emulators for layer in emulator.layers]

    def __call__(
        self, values: Values, t: Float[Array, " rows"], x: Float[Array, "#rows columns"]
    ) -> Float[Array, "rows columns"]:
        # For one row, interpolating the basis costs less than building the whole grid.
        early = len(t) == 1 and (self.rows is None or self.rows.alignment is None)
        weights = [
            w for own in self.layers for w in (jnp.ones(1), own.weights(_inputs(own, values)))
        ]
        basis = self._down(values, self.tables.basis, t) if early else self.tables.basis
        total = matmul(joined(weights), basis.reshape(len(basis), -1))
        total = total.reshape(basis.shape[1:])
        return self._across(values, total if early else self._down(values, total, t), x)

    def error(
        self,
        values: Values,
        t: Float[Array, " rows"],
        x: Float[Array, "#rows columns"],
        moving: bool = False,
    ) -> Prediction:
        """The error of a call, about zero. Those of the layers are independent of each other.

        `moving` says that x depends on the values, so that a batch cannot share its modes.
        """
        basis, tail, rest = self.tables
        layers = self.layers
        of_layers, vectors = [], []
        start = 0
        for layer in layers:
            count = len(layer.basis.vectors)
            of_layers.append(layer.amplitudes(_inputs(layer, values))[:count])
            vectors.append(basis[start + 1 : start + 1 + count])  # the first row is the mean
            start += 1 + count
        amplitudes = jnp.concatenate([*of_layers, jnp.ones(len(tail))])
        of_bases, of_tails = zip(*(layer.sources for layer in layers), strict=True)

        curves = self._down(values, jnp.concatenate([*vectors, tail]), t)
        columns = self.columns
        moving |= any(axis and axis.alignment for axis in (self.rows, columns))
        correlated_std = None
        if columns is not None and moving and not columns.spline.is_sparse(x):
            # Summing the squares before interpolating lets XLA skip the modes for `std`.
            unit = unit_of(jnp.abs(curves).max((0, 2)))[:, None]
            place = columns.place(values, x)
            squares = columns.spline.sum_of_squares(amplitudes**2, curves / unit, place)
            correlated_std = unit * safe_sqrt(squares)
        return Prediction.of_error(
            amplitudes,
            self._across(values, curves, x),
            in_quadrature(list(self._across(values, self._down(values, rest, t), x))),
            of_bases + of_tails,
            correlated_std,
        )

    def first(self, count: int) -> "Surface":
        """The sum of the first `count` emulators."""
        fewer = dataclasses.replace(self, emulators=self.emulators[:count])
        sizes = np.sum([(1 + len(own.basis.vectors), len(own.tail), 1) for own in fewer.layers], 0)
        tables = _Tables(*(table[:size] for table, size in zip(self.tables, sizes, strict=True)))
        return dataclasses.replace(fewer, tables=tables)

    def at(
        self, t: Float[np.ndarray, " rows"] | None, x: Float[np.ndarray, " x"] | None
    ) -> "Surface":
        """The same function, faster, for these t or x alone. It is not for saving."""
        surface = self
        rows, columns = self.rows, self.columns
        if t is not None and rows and not rows.alignment and len(t) <= len(rows.spline.nodes):
            mixing = rows.spline.matrix(t)
            tables = _Tables(*(mixing @ table for table in self.tables))
            surface = dataclasses.replace(surface, rows=None, tables=tables)
        if x is not None and columns and not columns.alignment:
            surface = dataclasses.replace(
                surface, columns=_FixedAxis(columns.spline, matrix=columns.spline.matrix(x).T)
            )
        return surface

    def _coefficients(self, flat: Float[np.ndarray, "parts outputs"]) -> np.ndarray:
        columns = (self.emulators[0].shape or (1,))[-1]
        table = flat.reshape(len(flat), flat.shape[1] // columns, columns)
        for index, axis in ((1, self.rows), (2, self.columns)):
            table = table if axis is None else axis.spline.coefficients(table, index)
        return np.ascontiguousarray(table)

    def _down(self, values: Values, coefficients: Any, t: Array) -> Array:
        if self.rows is None:
            return coefficients
        return self.rows.spline.blend(coefficients, self.rows.place(values, t))

    def _across(self, values: Values, coefficients: Array, x: Array) -> Array:
        if self.columns is None:
            return coefficients
        if isinstance(self.columns, _FixedAxis):
            return matmul(coefficients, self.columns.matrix)
        return self.columns.spline(coefficients, self.columns.place(values, x))


def _inputs(layer: Layer, values: Values) -> Array:
    return stack_columns([values[name] for name in layer.space.names])
