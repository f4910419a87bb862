"""Every differentiable feature through each of JAX's interfaces, at two sizes.

Each feature and size has a process of its own, so the first call and the memory are its own too.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxemu
from benchmarks import _peers, _problems
from benchmarks._problems import PARAMS
from benchmarks.harness import Table, best_time, duration, in_new_process, tenfold, time_once
from jaxemu import cosmo
from jaxemu.cosmo import background
from jaxemu.cosmo.approximate import approximate_power

ROWS, Z = 256, _peers.REDSHIFT
PHYSICS = jaxemu.Space({name: (0.95 * x, 1.05 * x) for name, x in PARAMS.items()})


class Case(NamedTuple):
    """A function of one row of `space`. `peer()` prepares the peer, and returns a call to it."""

    function: Callable
    space: jaxemu.Space
    peer_name: str = ""
    peer: Callable | None = None


def named(space, function):
    return lambda row: function(dict(zip(space.names, row, strict=True)))


def pyccl(task):
    def prepare():
        from benchmarks import _ccl_shear

        return lambda: task(_ccl_shear, _ccl_shear.ccl_cosmology(PARAMS))

    return "pyccl", prepare


def emulator(scale):
    model = _problems.emulator(points=420 * scale)
    return Case(model, model.space, "cosmopower-jax", _peers.jitted_cosmopower)


def emulator_error(scale):
    model = _problems.emulator(points=420 * scale)

    def peer():
        return partial(_peers.scikit_learn(model.theta, np.log(model.y)), model.space.sample(1))

    return Case(lambda row: model.predict(row).std, model.space, "scikit-learn", peer)


def spectrum(name, call, probe=None):
    def case(scale):
        pk = jaxemu.load(name)
        function = call(pk, np.geomspace(0.01, 4, 420 * scale))
        peer = ("cosmopower-jax", partial(_peers.jitted_cosmopower, probe)) if probe else ()
        return Case(function, pk.space, *peer)

    return case


def covariance_matrix(scale):
    return Case(_problems.covariance(27 * scale), _problems.SPACE)


def covariance_density(scale):
    model, residual = _problems.covariance(27 * scale), np.ones(27 * scale)

    def peer():
        density = partial(jax.scipy.stats.multivariate_normal.logpdf, residual, 0 * residual)
        return partial(jax.jit(lambda row: density(model(row))), jnp.ones(5))

    return Case(partial(model.log_prob, residual), model.space, "jax.scipy.stats", peer)


def posterior(scale):
    return Case(named(_problems.SPACE, _problems.posterior(27 * scale).log_prob), _problems.SPACE)


def distance(scale):
    z = np.linspace(0.01, 3, 100 * scale)
    peer = pyccl(lambda _, own: own.comoving_radial_distance(1 / (1 + z)))
    return Case(named(PHYSICS, lambda p: background.comoving_distance(p, z)), PHYSICS, *peer)


def halofit(scale):
    k = np.geomspace(1e-3, 10, 420 * scale)
    peer = pyccl(lambda _, own: own.nonlin_matter_power(k, 1 / (1 + Z)))
    return Case(named(PHYSICS, lambda p: approximate_power(p, k, Z)), PHYSICS, *peer)


def shear(statistic):
    def case(scale):
        pk, ell = jaxemu.load("camb"), np.geomspace(20, 5000, 64 * scale)
        z, nz, edges = _problems.Z, _problems.NZ, np.geomspace(0.5, 300, 9 * scale + 1)
        survey, wide = cosmo.Shear(pk, z, nz), np.geomspace(1, 2e5, 200)

        def spectra(ccl, own, ell=ell):
            return ccl.pair_spectra(own, ccl.shear_tracers(own, {}, z, nz), ell)

        if statistic == "c_ell":
            return Case(lambda row: survey.c_ell(row, ell), pk.space, *pyccl(spectra))
        peer = pyccl(lambda ccl, own: ccl.binned_xi(own, wide, spectra(ccl, own, wide), edges))
        return Case(survey.data_vector(edges), pk.space, *peer)

    return case


def shear_covariance(scale):
    edges = np.geomspace(1, 200, 20 * scale + 1)

    def peer():
        from benchmarks._ccl_shear import CclCovariance

        return partial(CclCovariance(edges), PARAMS, np.ones(1), np.ones((1, 1)))

    total = named(PHYSICS, lambda params: cosmo.shear_covariance(params, edges).total)
    return Case(total, PHYSICS, "pyccl", peer)


def on_points(function):
    return lambda pk, k: lambda row: function(pk)(row, k, Z)


def error_of(pk, k):
    return lambda row: pk.predict(row, k, Z).std


def with_tails(pk, k):
    wide = pk.extended()
    return lambda row: wide(row, 100 * k, 8 * Z)


FEATURES = {
    "Emulator, 420 outputs": emulator,
    "Its error": emulator_error,
    "`mira-titan`, 420 k": spectrum("mira-titan", on_points(lambda pk: pk), "mpk_nonlin"),
    "Its `at`": spectrum("mira-titan", lambda pk, k: pk.at(k, Z), "mpk_nonlin"),
    "Its `at`'s error": spectrum(
        "mira-titan", lambda pk, k: partial(lambda at, row: at.predict(row).std, pk.at(k, Z))
    ),
    "Its `extended`": spectrum("mira-titan", with_tails),
    "`camb`, 420 k": spectrum("camb", on_points(lambda pk: pk), "mpk_nonlin"),
    "Its `linear`": spectrum("camb", on_points(lambda pk: pk.linear), "mpk_lin"),
    "Its `predict`": spectrum("camb", error_of),
    "Covariance, 27 bins": covariance_matrix,
    "Its `log_prob`": covariance_density,
    "`Posterior`, 27 bins": posterior,
    "Distance, 100 z": distance,
    "Halofit, 420 k": halofit,
    "Shear C_ell, 15 x 64": shear("c_ell"),
    "Shear xi, 270 points": shear("xi"),
    "`shear_covariance`, 20 bins": shear_covariance,
}


def measure(name, scale):
    function, space, peer_name, peer = FEATURES[name](scale)
    theta, timed = space.sample(ROWS), partial(best_time, budget=0.2)
    rows, gradient = jnp.asarray(theta), jax.grad(lambda row: function(row).sum())
    seconds = [
        time_once(function, theta[0])[1],
        timed(function, theta[0]),
        timed(jax.jit(function), rows[0]),
        timed(jax.jit(jax.vmap(function)), rows) / ROWS,
        timed(jax.jit(gradient), rows[0]),
    ]
    return seconds, peer_name, timed(peer()) if peer and scale == 1 else None


def run():
    yield Table("", "First call", "Plain call", "jit", "vmap, each", "Gradient", "Memory", "Peer")
    for name in FEATURES:
        (usual, peer_name, peer), memory = in_new_process(measure, name, 1)
        (large, *_), more = in_new_process(measure, name, 10)
        cells = [tenfold(duration(a), b / a) for a, b in zip(usual, large, strict=True)]
        beside = f"{peer_name}: {duration(peer)}, {peer / usual[2]:,.1f}x" if peer else ""
        yield name, *cells, tenfold(f"{memory:,.0f} MB", more / memory), beside
