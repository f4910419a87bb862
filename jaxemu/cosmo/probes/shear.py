"""Cosmic shear from any power spectrum, in the Limber approximation."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemu._jax.tracing import float_type, namespace
from jaxemu.core.checks import column_names, unknown_name
from jaxemu.core.model import call
from jaxemu.core.moving_prediction import predict_rows
from jaxemu.core.prediction import Prediction
from jaxemu.core.space import Parameters, Range, Space
from jaxemu.core.stored import Stored
from jaxemu.cosmo.parameters import checked
from jaxemu.cosmo.power.spectrum import PowerSpectrum
from jaxemu.cosmo.probes import hankel, shear_calls
from jaxemu.cosmo.probes.limber import LineOfSight
from jaxemu.cosmo.probes.shear_calls import Effects, Xi
from jaxemu.cosmo.probes.tracers import Distributions
from jaxemu.cosmo.quantities import MEANINGS
from jaxemu.covariance.matrices import kept_bins

MAX_SHIFT = 0.25
MAX_MULTIPOLE = 1e7
_NODES = 48


class Shear(Stored):
    """Tomographic shear spectra and correlation functions: `Shear(pk, z, nz)`.

    Pairs of source bins run (0, 0), (0, 1), ... with i <= j. `params` holds the spectrum's
    parameters and any of these, which are 0 when left out:

    - `A_IA`, `eta_IA`: nonlinear alignments of amplitude A_IA ((1 + z) / 1.62)^eta_IA;
    - `delta_z_0`, ...: each bin's sources follow n(z - delta_z);
    - `m_0`, ...: each bin's shear is multiplied by 1 + m.

    Args:
        pk: The total-matter spectrum, which is extended beyond its range. For baryons pass a
            model that has them, or `pk.times(factor)`.
        z, nz: Redshifts, and each bin's distribution (bins, len(z)) in any normalisation.
    """

    pk: PowerSpectrum
    sources: Distributions
    line: LineOfSight
    nuisance: Space = eqx.field(static=True)

    def __init__(self, pk: PowerSpectrum, z: ArrayLike, nz: ArrayLike) -> None:
        if not isinstance(pk, PowerSpectrum):
            raise ValueError(
                f'pk must be a PowerSpectrum, as from jaxemu.load("camb"); got {type(pk).__name__}.'
            )
        if pk.info.get("matter") == "cold":
            raise ValueError(
                "This is a spectrum of cold matter, but massive neutrinos lens too. Give one of "
                'all matter, such as "mira-titan".'
            )
        self.pk, self.sources = pk.extended(), Distributions(z, nz)
        self.line = LineOfSight(self.sources, _NODES, margin=MAX_SHIFT)
        self.nuisance = _nuisance_space(self.line.bins)
        if shared := set(self.nuisance.names) & set(pk.space.names):
            raise ValueError(f"The spectrum's parameter {min(shared)} has a meaning in Shear too.")

    @property
    def space(self) -> Space:
        """The spectrum's parameters: the columns of an array given as `params`."""
        return self.pk.space

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The source bins of each row of a result."""
        bins = range(self.line.bins)
        return [(i, j) for i in bins for j in bins[i:]]

    def c_ell(self, params: Parameters, ell: ArrayLike) -> Float[Array, "*batch pairs ell"]:
        """The E-mode spectra, with k = (ell + 1/2) / chi and the spin-2 prefactor."""
        return call(shear_calls.c_ell, self, *self._stack(params), _checked_multipoles(ell))

    def xi(self, params: Parameters, edges_arcmin: ArrayLike) -> Xi:
        """xi_plus and xi_minus on a flat sky, averaged over each annulus with weight theta."""
        return call(shear_calls.xi, self, *self._stack(params), *_transform(edges_arcmin))

    def extrapolated_c_ell(
        self, params: Parameters, ell: ArrayLike
    ) -> Float[Array, "*batch pairs ell"]:
        """The share of `c_ell` that comes from beyond the spectrum's trained k and z."""
        point = self._stack(params)
        return call(shear_calls.extrapolated_c_ell, self, *point, _checked_multipoles(ell))

    def extrapolated_xi(self, params: Parameters, edges_arcmin: ArrayLike) -> Xi:
        """The same for `xi`. Its kernels oscillate, so a share can be negative."""
        point = self._stack(params)
        return call(shear_calls.extrapolated_xi, self, *point, *_transform(edges_arcmin))

    def data_vector(
        self, edges_arcmin: ArrayLike, keep: Any = None, nuisance: Sequence[str] = ()
    ) -> "ShearVector":
        """xi_plus and then xi_minus as one flat model with an error, for `Likelihood`.

        Args:
            keep: The points to return, as indices or a mask: a `TwoPoint`'s `index`.
            nuisance: The parameters to add to its `space`. "delta_z" and "m" mean every bin's.
        """
        edges = hankel.checked_edges(edges_arcmin)
        size = 2 * len(self.pairs) * (len(edges) - 1)
        ranges = self.space.limits
        for name in [nuisance] if isinstance(nuisance, str) else nuisance:
            ranges |= self._nuisance_ranges(name)
        rows = kept_bins(slice(None) if keep is None else keep, size)
        return ShearVector(self, rows.astype(np.int32), edges, Space(ranges))

    def _stack(self, params: Any) -> tuple[Float[Any, "*batch d"], Effects]:
        """The spectrum's parameters and then every nuisance parameter, as one checked array."""
        given = {}
        if (names := column_names(params)) is not None:
            given = {name: params[name] for name in names if name in self.nuisance.names}
            params = {name: params[name] for name in names if name not in given}
            for name in params:
                if not (name in MEANINGS or name in self.space.names or self._is_held(name)):
                    message = self.pk.parameters.unknown(name, self.nuisance.names)
                    raise ValueError(self._misnumbered(name) or message)
        parts = (
            self.pk.stack(params),
            self.nuisance.stack(dict.fromkeys(self.nuisance.names, 0.0) | given),
        )
        xp = namespace(parts)
        batch = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        theta = xp.concatenate([xp.broadcast_to(x, (*batch, x.shape[-1])) for x in parts], axis=-1)
        return theta, Effects("A_IA" in given, any(name.startswith("delta_z") for name in given))

    def _misnumbered(self, name: Any) -> str | None:
        """Surveys count bins from 1, so their m1 is m_0 here, and m_1 must not be suggested."""
        if not re.fullmatch(r"(m|d(elta)?_?z)_?\d+", str(name), re.IGNORECASE):
            return None
        advice = (
            f"Source bins count from 0 to {self.line.bins - 1}, so the first bin's parameters are "
            "m_0 and delta_z_0."
        )
        return unknown_name(name, self.nuisance.names, advice)

    def _is_held(self, name: str) -> bool:
        return name in dict(self.pk.parameters.fixed)

    def _nuisance_ranges(self, wanted: str) -> dict[str, Range]:
        pairs = self.nuisance.limits.items()
        ranges = {n: r for n, r in pairs if wanted in (n, n.rstrip("0123456789").rstrip("_"))}
        if not ranges:
            raise ValueError(self._misnumbered(wanted) or unknown_name(wanted, self.nuisance.names))
        return ranges

    def __repr__(self) -> str:
        return f"Shear({self.line.bins} source bins, {self.pk!r})"


class ShearVector(Stored):
    """The data vector of `Shear.data_vector`. It is called like an `Emulator`."""

    shear: Shear
    keep: Int[np.ndarray, " p"]
    edges: tuple[float, ...] = eqx.field(static=True)
    space: Space = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int]:
        return (len(self.keep),)

    def __call__(self, params: Parameters) -> Float[Array, "*batch p"]:
        return call(shear_calls.data_vector, self, *self._stack(params), *_transform(self.edges))

    def predict(self, params: Parameters) -> Prediction:
        """The vector, and the error of the spectrum and its tails carried through as `modes`."""
        point = self._stack(params)
        return predict_rows(shear_calls.prediction, self, *point, *_transform(self.edges))

    def _stack(self, params: Parameters) -> tuple[Float[Any, "*batch d"], Effects]:
        if column_names(params) is None:
            theta = self.space.stack(params)
            params = {name: theta[..., i] for i, name in enumerate(self.space.names)}
        return self.shear._stack(params)

    def __repr__(self) -> str:
        return f"ShearVector({len(self.keep)} points, {', '.join(self.space.names)})"


def _nuisance_space(bins: int) -> Space:
    shifts = {f"delta_z_{i}": (-MAX_SHIFT, MAX_SHIFT) for i in range(bins)}
    biases = {f"m_{i}": Range(-0.5, 0.5, hint="The shear is scaled by 1 + m.") for i in range(bins)}
    return Space({"A_IA": (-10.0, 10.0), "eta_IA": (-10.0, 10.0), **shifts, **biases})


def _checked_multipoles(ell: ArrayLike) -> Any:
    ell = checked("ell", ell, 0.0, MAX_MULTIPOLE)
    if ell.ndim > 1:
        raise ValueError(f"ell must be a number or a vector; got shape {ell.shape}.")
    return ell


def _transform(edges_arcmin: Any) -> list[np.ndarray]:
    """Multipoles, and the matrix from spectra at them to xi_plus and xi_minus side by side."""
    tables = _cached_transform(hankel.checked_edges(edges_arcmin))
    return [np.array(table, float_type()) for table in tables]


@lru_cache(maxsize=16)
def _cached_transform(edges: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    fine, weight, kernel = hankel.annulus_kernels(edges, minus=True)
    ell = hankel.multipoles(fine[-1], per_decade=9)
    weighted = kernel * weight * shear_calls.spin_factor(fine)
    return ell, (weighted @ hankel.interpolation(ell, fine, 1.5)).T
