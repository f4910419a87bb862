"""Rebuild the shipped `coyote` model and the demo's spectra: 77 CAMB runs, a few minutes."""

from importlib.metadata import version

import numpy as np
import shipping
from shipped_runs import COYOTE_K, COYOTE_Z, coyote_edge_runs, coyote_runs

import jaxemu
from jaxemu.cosmo import PowerSpectrum, coyote, fit_power

DESCRIPTION = (
    "Halofit (Takahashi) spectra from CAMB at the 37 cosmologies of the Coyote Universe, with h "
    "from the CMB's acoustic scale. It holds no N-body data: its errors are those of interpolating "
    "Halofit, which itself differs from simulations by about 5%."
)
CREDITS = [
    "Design: Heitmann, Higdon, White, Habib, Williams, Lawrence & Wagner (2009), ApJ 705, 156",
    "Halofit: Smith et al. (2003), MNRAS 341, 1311; Takahashi et al. (2012), ApJ 761, 152",
    shipping.CAMB_CREDIT,
]
DESIGN, TABLE_3, RANDOM = slice(37), slice(37, 47), slice(47, None)


def scores(pk, runs, rows):
    theta, k, z = runs.theta[rows], COYOTE_K, COYOTE_Z
    return {
        "nonlinear": shipping.tested(pk.predict(theta, k, z), runs["power"][rows]),
        "linear": shipping.tested(pk.predict(theta, k, z, linear=True), runs["linear"][rows]),
        "A_s_worst": shipping.worst_amplitude(pk, theta, runs["A_s"][rows]),
        "test_runs": len(theta),
    }


def build(options):
    runs = coyote_runs(options.folder, options.workers)
    theta, power, linear, k, z = runs.theta, runs["power"], runs["linear"], COYOTE_K, COYOTE_Z
    coyote.SPECTRA_FILE.parent.mkdir(exist_ok=True)
    spectra = {"design": power[DESIGN].astype("f4"), "tests": power[TABLE_3].astype("f4")}
    np.savez_compressed(coyote.SPECTRA_FILE, k=k, z=z, **spectra)

    fixed = {"h": "cmb"}
    fitted = fit_power(
        coyote.SPACE, theta[DESIGN], k, z, power[DESIGN], fixed, linear=linear[DESIGN]
    )
    pk = PowerSpectrum.from_emulators(
        shipping.compact(fitted.emulator, keep_runs=True),
        k,
        z,
        linear=shipping.compact(fitted.linear_part.surface.emulators[0]),
        amplitude=shipping.amplitude(coyote.SPACE, theta[DESIGN], runs["A_s"][DESIGN]),
        fixed=fixed,
        info=fitted.info,
    )
    table_3 = {"table_3": scores(pk, runs, TABLE_3)["nonlinear"]}
    record = {"description": DESCRIPTION, "source": f"CAMB {version('camb')}", "credits": CREDITS}
    return shipping.with_record(pk, scores=table_3 | scores(pk, runs, RANDOM), **record)


def main():
    options = shipping.options(__doc__, keep="only score the shipped model at its edges")
    pk = jaxemu.load("coyote") if options.keep else build(options)
    edges = coyote_edge_runs(options.folder, options.workers)
    shipping.save(pk, options.out / "coyote.npz", scores(pk, edges, slice(None)))


if __name__ == "__main__":
    main()
