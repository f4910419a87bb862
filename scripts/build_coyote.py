"""Rebuild the shipped `coyote` model and the demo's spectra: 77 CAMB runs, a few minutes."""

from importlib.metadata import version

import numpy as np
import shipping
from shipped_runs import COYOTE_K, COYOTE_Z, coyote_runs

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


def main():
    options = shipping.options(__doc__)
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
    scores = {
        "table_3": shipping.tested(pk.predict(theta[TABLE_3], k, z), power[TABLE_3]),
        "nonlinear": shipping.tested(pk.predict(theta[RANDOM], k, z), power[RANDOM]),
        "linear": shipping.tested(pk.predict(theta[RANDOM], k, z, linear=True), linear[RANDOM]),
        "A_s_worst": abs(pk.A_s(theta[RANDOM]) / runs["A_s"][RANDOM] - 1).max(),
        "test_runs": len(theta[RANDOM]),
    }
    record = {"description": DESCRIPTION, "source": f"CAMB {version('camb')}", "credits": CREDITS}
    shipping.save(pk, options.out / "coyote.npz", scores=scores, **record)


if __name__ == "__main__":
    main()
