"""The fitting formulae against pyccl, and the shear covariance against its pyccl route."""

import jax
import numpy as np

from benchmarks._ccl_shear import CclCovariance, ccl_cosmology, divergence, worst_sigma_error
from benchmarks.harness import Row, best_time, time_once
from jaxemu import Space
from jaxemu.cosmo import background, shear_covariance
from jaxemu.cosmo.approximate import approximate_power, sigma

SPACE = Space(
    {
        "omega_m": (0.119, 0.31),
        "omega_b": (0.0215, 0.0235),
        "h": (0.6, 0.85),
        "n_s": (0.86, 1.06),
        "sigma_8": (0.611, 1.011),
        "w_0": (-1.3, -0.7),
        "w_a": (-0.7, 0.6),
    }
)
POINTS = [dict(zip(SPACE.names, row, strict=True)) for row in SPACE.sample(20).tolist()]
K, Z, RADII = (
    np.geomspace(1e-4, 30, 200),
    np.array([0.01, 0.5, 1, 2, 3]),
    np.geomspace(0.1, 100, 10),
)


def run():
    yield from formulae()
    yield from source_plane()
    yield from tomography()


def formulae():
    a = 1 / (1 + Z)
    pairs = {
        "Comoving distance": (
            background.comoving_distance,
            lambda c: c.comoving_radial_distance(a),
        ),
        "Growth factor": (background.growth_factor, lambda c: c.growth_factor(a)),
        "Growth rate": (background.growth_rate, lambda c: c.growth_rate(a)),
        "sigma(R)": (lambda p, _: sigma(p, RADII), lambda c: c.sigmaR(RADII)),
        "Eisenstein-Hu": (
            lambda p, z: approximate_power(p, K, z, nonlinear=False),
            lambda c: c.linear_matter_power(K, a),
        ),
        "Halofit": (lambda p, z: approximate_power(p, K, z), lambda c: c.nonlin_matter_power(K, a)),
    }
    oracles = [ccl_cosmology(params) for params in POINTS]
    for name, (ours, theirs) in pairs.items():
        ratios = [ours(p, Z) / theirs(c) for p, c in zip(POINTS, oracles, strict=True)]
        target = "under 0.5" if name == "Halofit" else "under 0.1"
        worst = 100 * abs(np.array(ratios) - 1).max()
        yield Row(f"{name}: worst difference from pyccl", worst, "%", target=target)
    ours = best_time(approximate_power, POINTS[0], K, Z)
    theirs = best_time(lambda: ccl_cosmology(POINTS[0]).nonlin_matter_power(K, a))
    yield Row("Eisenstein-Hu and Halofit, 200 k x 5 z", 1e3 * ours, "ms", "pyccl", 1e3 * theirs)


def source_plane():
    edges, name = np.geomspace(1, 200, 21), "Shear covariance, 20 bins"
    peer, plane = CclCovariance(edges), (np.ones(1), np.ones((1, 1)))
    yield Row(f"{name}: first call", time_once(shear_covariance, POINTS[0], edges)[1], "s")
    ours, theirs = best_time(shear_covariance, POINTS[0], edges), best_time(peer, POINTS[0], *plane)
    yield Row(name, 1e3 * ours, "ms", "pyccl", 1e3 * theirs, "20x")
    gradient = jax.jit(
        jax.grad(lambda params: 1e11 * shear_covariance(params, edges).total.trace())
    )
    yield Row(f"{name}: gradient", 1e3 * best_time(gradient, POINTS[0]), "ms")
    yield from agreement(name, [(peer(p, *plane), shear_covariance(p, edges)) for p in POINTS[:6]])


def tomography():
    edges, name = np.geomspace(0.5, 300, 10), "Shear covariance, 270 bins with shape noise"
    z = np.linspace(0.005, 2.5, 250)
    nz = np.exp(-0.5 * ((z - np.linspace(0.3, 1.1, 5)[:, None]) / 0.12) ** 2)

    def ours(params):
        return shear_covariance(params, edges, z=z, nz=nz, sigma_e=0.27, density_arcmin2=5.0)

    noise = np.full(5, 0.27**2 / 5 * np.radians(1 / 60) ** 2)
    peer, shares = CclCovariance(edges, minus=True), nz / nz.sum(1, keepdims=True)
    expected, seconds = time_once(peer, POINTS[0], z, shares, noise=noise)
    yield Row(name, 1e3 * best_time(ours, POINTS[0]), "ms", "pyccl", 1e3 * seconds)
    yield from agreement(name, [(expected, ours(POINTS[0]))])


def agreement(name, results):
    for i, term in enumerate(["Gaussian", "one-halo"]):
        worst = max(worst_sigma_error(theirs[i], ours[i]) for theirs, ours in results)
        yield Row(f"{name}: {term} sqrt(diag) from pyccl", 100 * worst, "%", target="under 0.5")
    worst = max(divergence(sum(theirs), ours.total) for theirs, ours in results)
    yield Row(f"{name}: KL from pyccl", worst, "nats", target="under 0.01")
