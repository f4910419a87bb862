"""Rebuild what sets the tails' error bars: python scripts/build_tail_errors.py RUNS_FOLDER

The 36 CAMB runs take about ten minutes. Run this again after scripts/build_tails.py.
"""

import jax
import numpy as np
import shipping
from shipped_runs import TAIL_K, TAIL_Z, tail_runs

from jaxemu.cosmo.approximate import PIVOT
from jaxemu.cosmo.power.tails import ERRORS_FILE, RESOLUTION, remoteness, shipped_tails
from jaxemu.cosmo.quantities import with_defaults

# Every wavenumber among the baryon wiggles, and fewer elsewhere.
COLUMNS = np.flatnonzero((np.arange(len(TAIL_K)) % 3 == 0) | ((TAIL_K > 0.03) & (TAIL_K < 0.35)))
ROWS = np.flatnonzero((TAIL_Z % 0.5 == 0) | (TAIL_Z < 1))
LAST_HALOFIT_Z = 5.0  # CAMB turns Halofit off soon after


def for_each_run(function, runs):
    """`function` of the quantities of each run."""

    def one(row, sigma_8):
        given = dict(zip(runs.names, row, strict=True))
        given.pop("A_s", None)
        return function(with_defaults(given | {"sigma_8": sigma_8}))

    with jax.enable_x64():
        return np.asarray(jax.jit(jax.vmap(one))(runs.theta, runs["sigma_8"]))


def ln_guide(runs, nonlinear):
    """The guide on the runs' grid, up to a constant for each run."""
    end = np.log1p(TAIL_Z), np.log(TAIL_K)[None]
    # The running counts as it does in a model's tails: at high k only in the linear spectrum.
    start = np.zeros(len(TAIL_Z)), np.full((1, len(TAIL_K)), np.log(PIVOT))
    start = start[0], start[1] + 1e-6 * np.sign(end[1] - start[1])
    return for_each_run(lambda values: shipped_tails().change(values, nonlinear, start, end), runs)


def differences(runs):
    """ln of each kind of spectrum over its guide. A baryon factor's guide is 1."""
    linear, nonlinear = (ln_guide(runs, kind) for kind in (False, True))
    halofit_change = np.log(runs["halofit"] / runs["hmcode"])
    held = np.minimum(np.arange(len(TAIL_Z)), np.searchsorted(TAIL_Z, LAST_HALOFIT_Z))
    hmcode = np.log(runs["hmcode"]) - nonlinear
    return {
        "linear": [np.log(runs[name]) - linear for name in ("linear", "cold_linear")],
        # HMcode's comes first, since the baryon factors go with it.
        "gravity": [
            hmcode,
            hmcode + halofit_change[:, held],
            np.log(runs["cold_hmcode"]) - nonlinear,
        ],
        "baryons": [np.log(runs["feedback"] / runs["hmcode"])],
    }


def packed(table):
    """Steps along k in whole multiples of the resolution, which compress well."""
    table = table.reshape(-1, *table.shape[-2:])[:, ROWS][..., COLUMNS]
    whole = np.round((table - table[:, :1, :1]) / RESOLUTION).astype(np.int32)
    return np.diff(whole, prepend=0).astype(np.int32)


def main():
    options = shipping.options(__doc__)
    campaigns = tail_runs(options.folder, options.workers)
    groups = [differences(runs) for runs in campaigns]
    tables = {kind: packed(np.hstack([own[kind] for own in groups])) for kind in groups[0]}
    np.savez_compressed(
        ERRORS_FILE,
        time=np.log1p(TAIL_Z[ROWS]),
        ln_k=np.log(TAIL_K[COLUMNS]),
        is_remote=np.concatenate([for_each_run(remoteness, runs) > 0 for runs in campaigns]),
        **tables,
    )
    print(ERRORS_FILE.name, f"{ERRORS_FILE.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
