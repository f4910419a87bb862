"""Cosmic shear measurements in the two-point FITS format that DES, KiDS and HSC publish."""

import dataclasses
import os
import warnings
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from jaxemu.cosmo.probes.angular_bins import edges_around
from jaxemu.cosmo.probes.hankel import checked_edges

_STATISTICS = {"G+R": "xi_plus", "G-R": "xi_minus"}
_TOLERANCE = 1e-3  # relative, between angles that a file has rounded
_MAX_ASYMMETRY = 0.05  # between two mirrored correlation coefficients

AngleRange = tuple[float | None, float | None]


@dataclasses.dataclass(frozen=True, eq=False)
class TwoPoint:
    """xi_plus and xi_minus, sorted into the order of `Shear.xi`. Source bins count from 0."""

    data: Float[np.ndarray, " p"]
    covariance: Float[np.ndarray, "p p"] | None
    index: Int[np.ndarray, " p"]  # each point's place in the complete vector: `keep` for a model
    statistic: np.ndarray  # "xi_plus" or "xi_minus"
    bins: Int[np.ndarray, "p 2"]
    angle_arcmin: Float[np.ndarray, " p"]
    edges_arcmin: Float[np.ndarray, " edges"]
    z: Float[np.ndarray, " n"]
    nz: Float[np.ndarray, "bins n"]
    sigma_e: Float[np.ndarray, " bins"] | None
    density_arcmin2: Float[np.ndarray, " bins"] | None

    def cut(
        self, xi_plus: AngleRange = (None, None), xi_minus: AngleRange = (None, None)
    ) -> "TwoPoint":
        """The points whose angle is within (smallest, largest) arcminutes; None is no limit."""
        keep = np.zeros(len(self.data), bool)
        for name, limits in ("xi_plus", xi_plus), ("xi_minus", xi_minus):
            if np.array(limits).shape != (2,):
                raise ValueError(f"{name} must be (smallest, largest) angle; got {limits!r}.")
            low = limits[0] or 0.0
            high = np.inf if limits[1] is None else limits[1]
            inside = (self.angle_arcmin >= low) & (self.angle_arcmin <= high)
            keep |= inside & (self.statistic == name)
        if not keep.any():
            raise ValueError("The cut leaves no point.")
        return self._take(np.flatnonzero(keep))

    def _take(self, rows: np.ndarray) -> "TwoPoint":
        names = ("data", "index", "statistic", "bins", "angle_arcmin")
        covariance = None if self.covariance is None else self.covariance[np.ix_(rows, rows)]
        points = {name: getattr(self, name)[rows] for name in names}
        return dataclasses.replace(self, covariance=covariance, **points)


def read_two_point(path: str | os.PathLike[str], edges_arcmin: ArrayLike | None = None) -> TwoPoint:
    """Read the shear correlation functions, their covariance and n(z); other statistics stay out.

    The angular bins are `edges_arcmin` if given, else the file's ANGLEMIN and ANGLEMAX, else the
    logarithmic bins that its ANG determines; if it does not, ValueError asks for `edges_arcmin`.
    The covariance is the mean of the file's matrix and its transpose.
    """
    from astropy.io import fits
    from astropy.utils.exceptions import AstropyUserWarning

    try:
        with warnings.catch_warnings(), open(path, "rb") as file:
            warnings.filterwarnings("error", ".*truncated", AstropyUserWarning)
            with fits.open(file, memmap=False, lazy_load_hdus=False) as extensions:
                return _read(extensions, edges_arcmin)
    except (OSError, EOFError, AstropyUserWarning) as error:
        raise ValueError(f"{path} cannot be read as a FITS file: {error}") from error
    except (fits.VerifyError, AttributeError, TypeError) as error:
        # astropy parses each card when it is first used, and builds no table from a bad header.
        raise ValueError(f"{path} has a damaged header: {error}") from error
    except (ValueError, KeyError) as error:
        raise ValueError(f"{path}: {error.args[0]}") from error


def _read(extensions: Any, edges_arcmin: ArrayLike | None) -> TwoPoint:
    tables = _shear_tables(extensions)
    z, nz, header = _distributions(extensions, tables)
    angles = _joined(tables, "ANG")
    edges, angular_bin = _angular_bins(tables, angles, edges_arcmin)
    bins = np.sort(np.stack([_joined(tables, "BIN1"), _joined(tables, "BIN2")], 1)).astype(int) - 1
    if bins.min() < 0 or bins.max() >= len(nz):
        raise ValueError(f"BIN1 and BIN2 must count from 1 to {len(nz)}, as the n(z) do.")
    statistic = np.concatenate([np.full(len(t.data), _STATISTICS[_quantity(t)]) for t in tables])
    # Each point's place in the complete vector, which runs over statistics, pairs and angles
    i, j = bins.T
    pair = i * len(nz) - i * (i + 1) // 2 + j
    block = (statistic == "xi_minus") * (len(nz) * (len(nz) + 1) // 2) + pair
    index = block * (len(edges) - 1) + angular_bin
    order = np.argsort(index)
    if len(twice := order[1:][np.diff(index[order]) == 0]):
        row = twice[0]
        raise ValueError(
            f"{statistic[row]} of bins {i[row] + 1} and {j[row] + 1} has two values in the angular "
            f"bin at {angles[row]:.4g} arcmin."
        )
    sigma_e, density = (_for_each_bin(header, key, len(nz)) for key in ("SIG_E", "NGAL"))
    data = _joined(tables, "VALUE")
    covariance = _covariance(extensions, tables)
    points = TwoPoint(
        data, covariance, index, statistic, bins, angles, edges, z, nz, sigma_e, density
    )
    return points._take(order)


def _quantity(table: Any) -> str:
    first, second = (str(table.header.get(key, "?")).upper() for key in ("QUANT1", "QUANT2"))
    return first if first == second else f"{first} x {second}"


def _shear_tables(extensions: Any) -> list[Any]:
    spectra = [table for table in extensions if table.header.get("2PTDATA")]
    tables = [table for table in spectra if _quantity(table) in _STATISTICS and len(table.data)]
    if not tables:
        found = ", ".join(f"{table.name} ({_quantity(table)})" for table in spectra)
        raise ValueError(
            "no xi_plus or xi_minus (a table with 2PTDATA, and QUANT1 = G+R or G-R). "
            f"Its two-point tables are: {found or 'none'}."
        )
    return tables


def _column(table: Any, name: str) -> np.ndarray:
    """One column as finite float64; angles in arcminutes."""
    from astropy import units

    if not _has(table, name):
        raise ValueError(f"the table {table.name} has no column {name}.")
    values = np.array(table.data[name], dtype=float)
    if values.ndim != 1:
        raise ValueError(f"{name} in {table.name} must hold one number in each row.")
    if not np.isfinite(values).all():
        raise ValueError(
            f"{name} in {table.name} is not finite in row {np.isfinite(values).argmin() + 1}."
        )
    if not name.startswith("ANG"):
        return values
    unit = table.columns[name].unit or table.columns["ANG"].unit
    if not unit:
        raise ValueError(f"{name} in {table.name} has no unit: set its TUNIT, such as arcmin.")
    return values * units.Unit(unit.lower().removesuffix("s")).to("arcmin")


def _has(table: Any, name: str) -> bool:
    return name in (column.upper() for column in table.columns.names)


def _joined(tables: list[Any], name: str) -> np.ndarray:
    return np.concatenate([_column(table, name) for table in tables])


def _distributions(extensions: Any, tables: list[Any]) -> tuple[np.ndarray, np.ndarray, Any]:
    """The redshifts, each source bin's n(z), and the header of their table."""
    names = {t.header[key].upper() for t in tables for key in ("KERNEL_1", "KERNEL_2")}
    if len(names) > 1:
        raise ValueError(
            f"the shear tables use several source samples: {', '.join(sorted(names))}."
        )
    (name,) = names
    if name not in extensions:
        raise ValueError(f"the n(z) table {name}, which the shear tables name, is missing.")
    table = extensions[name]
    count = 1
    while _has(table, f"BIN{count + 1}"):
        count += 1
    nz = np.stack([_column(table, f"BIN{i + 1}") for i in range(count)])
    return _column(table, "Z_MID"), nz, table.header


def _for_each_bin(header: Any, key: str, bins: int) -> np.ndarray | None:
    values = [header.get(f"{key}_{i + 1}") for i in range(bins)]
    return None if None in values else np.array(values, float)


def _distinct(angles: np.ndarray) -> np.ndarray:
    """The sorted angles, with those that differ only by rounding taken as one."""
    ordered = np.sort(angles)
    return ordered[np.append(True, ordered[1:] > ordered[:-1] * (1 + _TOLERANCE))]


def _angular_bins(
    tables: list[Any], angles: np.ndarray, given: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """The edges, and the bin of each point."""
    if angles.min() <= 0:
        raise ValueError("ANG must be positive.")
    if given is not None:
        edges = np.array(checked_edges(given))
    elif all(_has(table, "ANGLEMIN") and _has(table, "ANGLEMAX") for table in tables):
        low, high = _joined(tables, "ANGLEMIN"), _joined(tables, "ANGLEMAX")
        edges = _distinct(np.concatenate([low, high]))
        first, last = (np.searchsorted(edges, x, "right") for x in (low, high))
        if (last != first + 1).any():
            raise ValueError("the angular bins overlap; all points must share one set of edges.")
        return edges, first - 1
    else:
        edges = edges_around(angles)
    if angles.min() < edges[0] or angles.max() >= edges[-1]:
        raise ValueError(
            f"ANG runs from {angles.min():.4g} to {angles.max():.4g} arcmin, beyond edges_arcmin."
        )
    return edges, np.searchsorted(edges, angles, "right") - 1


def _covariance(extensions: Any, tables: list[Any]) -> np.ndarray | None:
    """The shear tables' block of the file's covariance, or None if the file has none."""
    marked = (image for image in extensions if image.header.get("COVDATA"))
    if (image := extensions["COVMAT"] if "COVMAT" in extensions else next(marked, None)) is None:
        return None
    matrix = np.array(image.data, dtype=float)
    header = image.header
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        raise ValueError(f"the covariance {image.name} has shape {matrix.shape}.")
    starts = {header[key].upper(): header[f"STRT_{key[5:]}"] for key in header["NAME_*"]}
    rows: list[int] = []
    for table in tables:
        if table.name.upper() not in starts:
            raise ValueError(f"the covariance {image.name} has no block named {table.name}.")
        start = starts[table.name.upper()]
        end = min([other for other in starts.values() if other > start] + [len(matrix)])
        if end - start != len(table.data):
            raise ValueError(
                f"{table.name} has {len(table.data)} rows, but its block of the covariance has "
                f"{end - start}."
            )
        rows += range(start, end)
    return _symmetric(matrix[np.ix_(rows, rows)])


def _symmetric(matrix: np.ndarray) -> np.ndarray:
    """The mean of the matrix and its transpose.

    Surveys integrate the two triangles separately. KiDS-1000's correlations differ by up to 0.017.
    """
    if not (np.isfinite(matrix).all() and (np.diag(matrix) > 0).all()):
        raise ValueError("the covariance must be finite, with a positive diagonal.")
    scale = np.sqrt(np.diag(matrix))
    if (gap := abs((matrix - matrix.T) / np.outer(scale, scale)).max()) > _MAX_ASYMMETRY:
        raise ValueError(f"the covariance is not symmetric: its correlations differ by {gap:.2g}.")
    return (matrix + matrix.T) / 2
