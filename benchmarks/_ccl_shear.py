"""Cosmic shear by pyccl and SciPy alone: the peer of the benchmarks and the oracle of the tests."""

import numpy as np
import pyccl as ccl
from scipy.interpolate import Akima1DInterpolator, CubicSpline
from scipy.special import j1, jv


def ccl_cosmology(params, **options):
    h = params["h"]
    return ccl.Cosmology(
        Omega_c=(params["omega_m"] - params["omega_b"] - params.get("omega_nu", 0)) / h**2,
        Omega_b=params["omega_b"] / h**2,
        h=h,
        n_s=params["n_s"],
        sigma8=params["sigma_8"],
        w0=params.get("w_0", -1),
        wa=params.get("w_a", 0),
        **{"m_nu": 93.14 * params.get("omega_nu", 0), "mass_split": "equal"}
        | {"transfer_function": "eisenstein_hu"}
        | options,
    )


def pair_spectra(cosmology, tracers, ell, **options):
    pairs = zip(*np.triu_indices(len(tracers)), strict=True)
    return np.array(
        [cosmology.angular_cl(tracers[i], tracers[j], ell, **options) for i, j in pairs]
    )


def binned_xi(cosmology, ell, c_ell, edges_arcmin):
    """(2, pairs, angles): pyccl's FFTLog, averaged over each annulus by Gauss-Legendre."""
    x, weights = np.polynomial.legendre.leggauss(6)
    theta = edges_arcmin[:-1, None] + np.diff(edges_arcmin)[:, None] * (x + 1) / 2
    weights = weights * theta / (weights * theta).sum(1, keepdims=True)
    xi = [
        cosmology.correlation(ell=ell, C_ell=row, theta=theta.ravel() / 60, type=kind)
        for kind in ("GG+", "GG-")
        for row in c_ell
    ]
    return (np.reshape(xi, (2, len(c_ell), *theta.shape)) * weights).sum(-1)


class CclCovariance:
    """Gaussian and one-halo terms by brute force. What is constant is computed beforehand."""

    def __init__(self, edges_arcmin, minus=False, nodes=512, fine=2**16):
        self.ell, self.fine = np.geomspace(1, 3e5, nodes), np.geomspace(1, 3e5, fine)
        theta = np.radians(edges_arcmin / 60)[:, None]
        x = self.fine * theta
        primitives = [x * j1(x)]
        if minus:
            primitives.append(np.where(x < 0.05, 0, 4 + (x - 8 / x) * j1(x) - 8 * jv(2, x)))
        self.annuli = np.tile(np.pi * np.diff(theta[:, 0] ** 2), len(primitives))
        self.kernel = np.vstack([np.diff(f, axis=0) for f in primitives])
        self.kernel *= 2 * np.pi / self.annuli[:, None] / self.fine**2
        self.weighted = self.kernel * self.fine * np.gradient(self.fine) / (2 * np.pi)
        cardinal = CubicSpline(np.log(self.ell), np.eye(nodes))
        parts = np.array_split(np.arange(fine), 16)
        self.transform = sum(self.weighted[:, p] @ cardinal(np.log(self.fine[p])) for p in parts)
        self.statistics = len(primitives)

    def __call__(self, params, z_sources, shares, area_deg2=1000.0, noise=None):
        """`shares` (bins, len(z_sources)) weights source planes; `noise` is sigma_e^2 / n."""
        cosmology = ccl_cosmology(params, Omega_g=0.0, Neff=0.0)
        far = cosmology.comoving_radial_distance(1 / (1 + np.asarray(z_sources)))

        def kernels(chi):
            strength = 1.5 * params["omega_m"] / 2997.92458**2 / cosmology.scale_factor_of_chi(chi)
            return strength * chi * (shares @ np.maximum(1 - chi / far[:, None], 0))

        chi = np.linspace(0, far.max(), 512)
        tracers = [ccl.Tracer() for _ in shares]
        for tracer, kernel in zip(tracers, kernels(chi), strict=True):
            tracer.add_tracer(cosmology, kernel=(chi, kernel))
        c_ell = pair_spectra(cosmology, tracers, self.ell - 0.5)  # pyccl's k is (ell + 1/2) / chi
        terms = (
            self._gaussian(c_ell, len(shares), noise),
            self._one_halo(cosmology, kernels, chi[-1]),
        )
        return [self._ordered(term) / (area_deg2 * np.radians(1) ** 2) for term in terms]

    def _gaussian(self, c_ell, bins, noise):
        pairs = list(zip(*np.triu_indices(bins), strict=True))
        fine = np.exp(CubicSpline(np.log(self.ell), np.log(c_ell), axis=1)(np.log(self.fine)))
        signal = dict(zip(pairs, fine, strict=True))
        signal |= {pair[::-1]: row for pair, row in signal.items()}
        white = np.diag(np.zeros(bins) if noise is None else noise)

        def block(i, j, k, m):
            both = [((i, k), (j, m)), ((i, m), (j, k))]
            pure = sum(white[a] * white[b] for a, b in both)
            mixed = sum((signal[a] + white[a]) * (signal[b] + white[b]) for a, b in both) - pure
            return (self.weighted * mixed) @ self.kernel.T + np.diag(2 * pure / self.annuli)

        return np.array([[block(*first, *second) for second in pairs] for first in pairs])

    def _one_halo(self, cosmology, kernels, farthest):
        abundance = ccl.halos.MassFuncSheth99(mass_def="200m", mass_def_strict=False)
        profile = ccl.halos.HaloProfileNFW(mass_def="200m", concentration="Duffy08")
        mass, density = np.logspace(10, 17, 71), cosmology.rho_x(1.0, "matter")
        x, weights = np.polynomial.legendre.leggauss(40)
        chi, widths = farthest * (x + 1) ** 2 / 4, farthest * (x + 1) / 2 * weights
        grams = []
        for distance, a in zip(chi, cosmology.scale_factor_of_chi(chi), strict=True):
            squares = (profile.fourier(cosmology, self.ell / distance, mass, a) / density) ** 2
            each = self.transform @ squares.T
            grams.append(each * abundance(cosmology, mass, a) * 0.1 @ each.T)
        lensing = kernels(chi)
        pairs = np.prod(lensing[np.array(np.triu_indices(len(lensing)))], axis=0)
        return np.einsum("pn,qn,nab->pqab", pairs * widths / chi**6, pairs, grams)

    def _ordered(self, blocks):
        rows = np.array_split(np.arange(len(self.kernel)), self.statistics)
        places = [(pair, row) for part in rows for pair in range(len(blocks)) for row in part]
        pair, row = np.array(places).T
        return blocks[pair[:, None], pair, row[:, None], row]


def divergence(true, predicted):
    """KL(true || predicted) of zero-mean Gaussians, in nats."""
    from scipy.linalg import eigh

    ratios = eigh(true, np.asarray(predicted, float), eigvals_only=True)
    return float(np.sum(ratios - 1 - np.log(ratios)) / 2)


def worst_sigma_error(true, predicted):
    return float(abs(np.sqrt(np.diag(predicted) / np.diag(true)) - 1).max())


def tabulated(pk, params):
    """A jaxemu spectrum as pyccl's table, so that both codes project the same P(k, z)."""
    k = np.exp(np.log(0.15) + 1.5 * np.sinh(np.linspace(-2.5, 3.0, 500)))
    a = np.geomspace(0.13, 1, 50)
    power = np.asarray(pk.extended()(params, k, np.maximum(1 / a - 1, 0)), float)
    return ccl.Pk2D(a_arr=a, lk_arr=np.log(k), pk_arr=np.log(power), is_logp=True)


def shear_tracers(cosmology, params, z, nz, samples=None):
    """pyccl's tracers with `params`' nuisances. `samples` refines a jagged n(z) for its splines."""
    grid = z if samples is None else np.linspace(z[0], z[-1], samples)
    tracers = []
    for i, row in enumerate(Akima1DInterpolator(z, nz, axis=1)(grid)):
        moved = grid + params.get(f"delta_z_{i}", 0.0)
        row, moved = row[moved > 0], moved[moved > 0]
        bias = params.get("A_IA", 0.0) * ((1 + moved) / 1.62) ** params.get("eta_IA", 0.0)
        options = {"dndz": (moved, row), "ia_bias": (moved, bias) if bias.any() else None}
        tracers.append(ccl.WeakLensingTracer(cosmology, n_samples=samples or 256, **options))
    return tracers
