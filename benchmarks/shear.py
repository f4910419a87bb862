"""Cosmic shear against jax-cosmo and pyccl, and the KiDS-1000 posterior against Cobaya."""

import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxemu
from benchmarks import _ccl_shear as by_ccl
from benchmarks._problems import NZ, PARAMS, SCALES, Z
from benchmarks.harness import Row, best_time, time_once
from jaxemu import cosmo, inference
from jaxemu.numerics.nuts import r_hat_and_ess

FEEDBACK = {"log10_T_agn": 7.8}
ELL = np.geomspace(20, 5000, 64)
SHIFTS = tuple(f"delta_z_{i}" for i in range(5))


def run():
    yield accuracy()
    if folder := kids_folder():
        yield from data_vector(cosmo.read_two_point(folder / "xipm_KIDS1000.fits"))


def run_long():
    yield from against_jax_cosmo()  # which takes about two minutes to compile
    if folder := kids_folder():
        yield from posteriors(folder)


def kids_folder():
    root = os.environ.get("JAXEMU_REFERENCE_DATA")
    return Path(root) / "kids1000" if root else None


def against_jax_cosmo():
    import jax_cosmo

    shear = cosmo.Shear(jaxemu.load("camb"), Z, NZ)
    sources = [jax_cosmo.redshift.smail_nz(2.0, 2.0, scale, zmax=3.0) for scale in SCALES]
    for source in sources:
        source(1.0)  # it normalises itself on first use, which need not be compiled

    def ours(params, ell):
        return jnp.log(shear.c_ell(params | FEEDBACK, ell)).sum()

    def theirs(params, ell):
        # Two parameters to our five: with all five, compiling takes over six minutes and 4 GB.
        dark = (params["omega_m"] - PARAMS["omega_b"]) / PARAMS["h"] ** 2
        cosmology = jax_cosmo.Planck15(Omega_c=dark, sigma8=params["sigma_8"])
        probes = [jax_cosmo.probes.WeakLensing(sources)]
        return jnp.log(jax_cosmo.angular_cl.angular_cl(cosmology, ell, probes)).sum()

    functions = [jax.jit(jax.value_and_grad(function)) for function in (ours, theirs)]
    first = [time_once(function, PARAMS, ELL)[1] for function in functions]
    later = [1e3 * best_time(function, PARAMS, ELL) for function in functions]
    name = "Shear C_ell with gradient, 5 bins x 64 multipoles"
    yield Row(name, later[0], "ms", "jax-cosmo", later[1], "100x")
    yield Row(f"{name}: first call", first[0], "s", "jax-cosmo", first[1], "5x")


def accuracy():
    pk = jaxemu.load("camb")
    shear = cosmo.Shear(pk, Z, NZ)
    cosmology, table = by_ccl.ccl_cosmology(PARAMS), by_ccl.tabulated(pk, PARAMS | FEEDBACK)
    tracers = by_ccl.shear_tracers(cosmology, {}, Z, NZ, samples=1000)
    expected = by_ccl.pair_spectra(cosmology, tracers, ELL, p_of_k_a=table)
    worst = 100 * abs(shear.c_ell(PARAMS | FEEDBACK, ELL) / expected - 1).max()
    return Row("Shear C_ell: worst difference from pyccl", float(worst), "%", target="under 0.2")


def data_vector(kids):
    pk, params = jaxemu.load("camb"), PARAMS | FEEDBACK | {"A_IA": 0.5}
    model = cosmo.Shear(pk, kids.z, kids.nz).data_vector(kids.edges_arcmin)
    ell = np.geomspace(1, 2e5, 200)

    def peer(samples=None, power="delta_matter:delta_matter", **options):
        cosmology = by_ccl.ccl_cosmology(PARAMS, **options)
        tracers = by_ccl.shear_tracers(cosmology, params, kids.z, kids.nz, samples)
        c_ell = by_ccl.pair_spectra(cosmology, tracers, ell, p_of_k_a=power)
        return by_ccl.binned_xi(cosmology, ell, c_ell, kids.edges_arcmin).ravel()

    hmcode = {"halofit_version": "mead2020_feedback", "HMCode_logT_AGN": 7.8, "kmax": 30.0}
    with_camb = {"transfer_function": "boltzmann_camb", "matter_power_spectrum": "camb"}
    same_physics = time_once(peer, extra_parameters={"camb": hmcode}, **with_camb)[1]
    name, ours = "KiDS-1000 data vector", 1e3 * best_time(model, params)
    yield Row(name, ours, "ms", "pyccl with CAMB's HMcode", 1e3 * same_physics, "300x")
    yield Row(name, ours, "ms", "pyccl with Eisenstein-Hu and Halofit", 1e3 * best_time(peer))
    gradient = jax.jit(jax.grad(lambda params: 1e5 * model(params).sum()))
    yield Row(f"{name} with gradient", 1e3 * best_time(gradient, params), "ms")

    sigma = np.sqrt(np.diag(kids.covariance))
    worst = abs((model(params) - peer(power=by_ccl.tabulated(pk, PARAMS | FEEDBACK))) / sigma).max()
    yield Row(f"{name}: worst difference from pyccl", float(worst), "sigma", target="under 0.05")


def kids_posterior(pk, folder):
    """Asgari et al.'s (2021) priors, as far as the model's domain reaches."""
    from numpyro.distributions import MultivariateNormal

    kids = cosmo.read_two_point(folder / "xipm_KIDS1000.fits").cut(xi_minus=(4, None))
    shear = cosmo.Shear(pk, kids.z, kids.nz)
    model = shear.data_vector(kids.edges_arcmin, kids.index, nuisance=["A_IA", "delta_z"])
    shifts = [np.loadtxt(folder / name) for name in ("deltaz.asc", "SOM_cov_multiplied.asc")]
    fixed = {"w_0": -1.0, "w_a": 0.0, "omega_nu": 0.06 / 93.14}
    priors = fixed | {"h": (0.64, 0.82), "A_IA": (-6, 6), SHIFTS: MultivariateNormal(*shifts)}
    fiducial = PARAMS | FEEDBACK | fixed | dict.fromkeys(("A_IA", *SHIFTS), 0.0)
    error = model.predict(fiducial).modes
    likelihood = inference.Likelihood(model, kids.data, kids.covariance, model_error=error)
    return inference.Posterior(likelihood, priors)


def s_8(params):
    return params["sigma_8"] * (params["omega_m"] / params["h"] ** 2 / 0.3) ** 0.5


def posteriors(folder):
    camb = jaxemu.load("camb")
    with_baryons = jaxemu.load("mira-titan").times(camb.baryon_factor)
    for label, pk in ("camb", camb), ("mira-titan", with_baryons):
        start, name = time.perf_counter(), f"KiDS-1000 with {label}"
        posterior = kids_posterior(pk, folder)
        chain = inference.sample(posterior, draws=1500, target_acceptance=0.95, progress=False)
        chain = chain.with_derived(S_8=s_8)
        seconds, main = time.perf_counter() - start, label == "camb"
        for quantity, value, unit, target in [
            ("mean S_8", chain["S_8"].mean(), "", "0.739 to 0.779"),
            ("standard deviation of S_8", chain["S_8"].std(), "", ""),
            ("chi^2 at the peak, 225 points", inference.maximize(posterior).chi2, "", "under 275"),
            ("largest R-hat", max(chain.r_hat.values()), "", "under 1.01"),
            ("divergences", chain.divergences, "", ""),
            ("effective samples of S_8", chain.ess["S_8"], "", "400"),
            ("time from the file to the chain", seconds, "s", "about 300"),
        ]:
            yield Row(f"{name}: {quantity}", float(value), unit, target=target if main else "")
        if main:
            peer = metropolis(posterior, chain)
            ours = {"S_8": chain.ess["S_8"], "the slowest parameter": min(chain.ess.values())}
            for (which, size), rate in zip(ours.items(), peer, strict=True):
                title = f"{name}: effective samples of {which}"
                yield Row(title, size / chain.seconds, "1/s", "Cobaya Metropolis", rate)


def metropolis(posterior, chain, steps=15_000):
    """Effective samples per second, of S_8 and the least, of one Cobaya chain.

    It is given what it would otherwise have to learn: a typical point and NUTS's covariance.
    """
    import cobaya

    names = posterior.names
    compiled = jax.jit(lambda theta: posterior.log_prob(dict(zip(names, theta, strict=True))))
    draws = np.array([chain[name] for name in names])
    info = {
        "likelihood": {
            "kids": {
                "external": lambda **values: float(compiled(np.array([values[n] for n in names]))),
                "input_params": list(names),
            }
        },
        "params": {
            name: {"prior": list(chain.bounds[name]), "ref": float(chain[name][-1])}
            for name in names
        },
        "sampler": {
            "mcmc": {"covmat": np.cov(draws), "covmat_params": list(names), "seed": 0}
            | {"max_samples": steps, "Rminus1_stop": 0, "learn_proposal": False}
        },
        "debug": 40,
    }
    (_, sampler), elapsed = time_once(lambda: cobaya.run(info))
    table = sampler.products()["sample"].data
    columns = {
        name: np.repeat(table[name], table["weight"].astype(int)).to_numpy() for name in names
    }
    rates = [r_hat_and_ess(x[None])[1] / elapsed for x in (s_8(columns), *columns.values())]
    return float(rates[0]), float(min(rates))
