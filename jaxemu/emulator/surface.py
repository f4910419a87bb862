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

Values = Mapping[str, Any]  # the parameters of one point, by name


class _Tables(NamedTuple):
    """The B-spline coefficients of the layers' arrays, stacked in the order of the layers."""

    basis: Float[np.ndarray, "weights rows columns"]  # each layer's mean, and then its vectors
    tail: Float[np.ndarray, "t rows columns"]
    rest: Float[np.ndarray, "layers rows columns"]


class _FixedAxis(Axis):
    """An axis for one fixed set of points, to which `matrix` takes the spline's coefficients."""

    matrix: Float[np.ndarray, "nodes points"] = eqx.field(kw_only=True)


class Surface(Stored, kind="surface"):
    """The summed, transformed outputs of `emulators`, at any (t, x).

    t is the coordinate of the `rows` and x that of the `columns`, such as redshift and ln k. Each
    emulator takes the parameters that its own space names, and predicts the grid of nodes. Splines
    interpolate between them, except along an axis that is None.

    Methods take the parameter `values` of one point. x has one row for each t, or one for all.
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
        if (rows or columns) and any(own.empty is not None for own in emulators):
            raise ValueError(
                "Some of the emulator's outputs are empty, since too few runs held them. A spline "
                "needs the whole grid, so fit on a range that the runs fill."
            )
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
        """The layers of every emulator, in order."""
        return [layer for emulator in self.emulators for layer in emulator.layers]

    def __call__(
        self, values: Values, t: Float[Array, " rows"], x: Float[Array, "#rows columns"]
    ) -> Float[Array, "rows columns"]:
        # Each layer's mean is a row of the table too, with the weight 1.
        pairs = [(jnp.ones(1), layer.weights(_inputs(layer, values))) for layer in self.layers]
        weights = joined([part for pair in pairs for part in pair])
        # For one row, interpolating the basis first costs less than building the whole grid.
        basis_first = len(t) == 1 and (self.rows is None or self.rows.alignment is None)
        basis = self._along_rows(values, self.tables.basis, t) if basis_first else self.tables.basis
        grid = matmul(weights, basis.reshape(len(basis), -1)).reshape(basis.shape[1:])
        curves = grid if basis_first else self._along_rows(values, grid, t)
        return self._along_columns(values, curves, x)

    def error(self, values: Values, t: Array, x: Array, moving: bool = False) -> Prediction:
        """The error of a call with the same arguments, about zero. The layers are independent.

        `moving` says that x depends on the values, so that a batch cannot share its error modes.
        """
        basis, tail, rest = self.tables
        stds, vectors = [], []
        start = 0
        for layer in self.layers:
            count = len(layer.basis.vectors)
            stds.append(layer.amplitudes(_inputs(layer, values))[:count])
            vectors.append(basis[start + 1 : start + 1 + count])  # the first row is the mean
            start += 1 + count
        amplitudes = jnp.concatenate([*stds, jnp.ones(len(tail))])
        of_bases, of_tails = zip(*(layer.sources for layer in self.layers), strict=True)

        curves = self._along_rows(values, jnp.concatenate([*vectors, tail]), t)
        columns = self.columns
        moving |= any(axis and axis.alignment for axis in (self.rows, columns))
        std = None  # of the correlated part, where there is a short cut to it
        if columns is not None and moving and not columns.spline.is_sparse(x):
            # If the squares are summed before interpolating, `std` need not compute the modes.
            unit = unit_of(jnp.abs(curves).max((0, 2)))[:, None]
            place = columns.place(values, x)
            squares = columns.spline.sum_of_squares(amplitudes**2, curves / unit, place)
            std = unit * safe_sqrt(squares)
        modes = self._along_columns(values, curves, x)
        rests = self._along_columns(values, self._along_rows(values, rest, t), x)
        independent = in_quadrature(list(rests))
        return Prediction.of_error(amplitudes, modes, independent, of_bases + of_tails, std)

    def first(self, count: int) -> "Surface":
        """The sum of the first `count` emulators."""
        fewer = dataclasses.replace(self, emulators=self.emulators[:count])
        sizes = np.sum([(1 + len(own.basis.vectors), len(own.tail), 1) for own in fewer.layers], 0)
        tables = _Tables(*(table[:size] for table, size in zip(self.tables, sizes, strict=True)))
        return dataclasses.replace(fewer, tables=tables)

    def at(
        self, t: Float[np.ndarray, " rows"] | None, x: Float[np.ndarray, " x"] | None
    ) -> "Surface":
        """A faster surface that serves only these t, or x, or both. It cannot be saved."""
        surface = self
        rows = self.rows
        columns = self.columns
        if t is not None and rows and not rows.alignment and len(t) <= len(rows.spline.nodes):
            mixing = rows.spline.matrix(t)
            tables = _Tables(*(mixing @ table for table in self.tables))
            surface = dataclasses.replace(surface, rows=None, tables=tables)
        if x is not None and columns and not columns.alignment:
            fixed = _FixedAxis(columns.spline, matrix=columns.spline.matrix(x).T)
            surface = dataclasses.replace(surface, columns=fixed)
        return surface

    def _coefficients(self, flat: Float[np.ndarray, "parts outputs"]) -> np.ndarray:
        """The spline coefficients, (parts, rows, columns), of flat values at the nodes."""
        columns = (self.emulators[0].shape or (1,))[-1]
        table = flat.reshape(len(flat), flat.shape[1] // columns, columns)
        for index, axis in ((1, self.rows), (2, self.columns)):
            table = table if axis is None else axis.spline.coefficients(table, index)
        return np.ascontiguousarray(table)

    def _along_rows(self, values: Values, coefficients: Any, t: Array) -> Array:
        if self.rows is None:
            return coefficients
        return self.rows.spline.blend(coefficients, self.rows.place(values, t))

    def _along_columns(self, values: Values, coefficients: Array, x: Array) -> Array:
        if self.columns is None:
            return coefficients
        if isinstance(self.columns, _FixedAxis):
            return matmul(coefficients, self.columns.matrix)
        return self.columns.spline(coefficients, self.columns.place(values, x))


def _inputs(layer: Layer, values: Values) -> Array:
    """The parameters that the layer takes, as one array."""
    return stack_columns([values[name] for name in layer.space.names])
