"""Interpolating noise-free matrices: the engine, on their generalized Cholesky factors."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxemu.core.space import Space
from jaxemu.covariance import gcd
from jaxemu.covariance.components import EmulatedSurface
from jaxemu.covariance.emulator import CovarianceEmulator
from jaxemu.covariance.frame import Frame
from jaxemu.covariance.matrices import invert_root, principal_root
from jaxemu.covariance.scores import Scores
from jaxemu.emulator.emulator import Emulator
from jaxemu.fitting.fit import fit

PAPER_VARIANCE_CUT = 1e-3  # Morrison & Schneider (2013), Sec. 4.2


def interpolate(
    space: Space,
    theta: Float[np.ndarray, "n d"],
    matrices: Float[np.ndarray, "n p p"],
    method: str,
    preset: str | None,
    seed: int,
    progress: bool,
) -> tuple[CovarianceEmulator, dict[str, Any]]:
    """The model and its record. Needs float64."""
    if preset not in (None, "paper"):
        raise ValueError(f"preset must be None or 'paper'; got {preset!r}.")
    options: dict[str, Any] = {"method": method, "seed": seed, "progress": progress}
    if preset == "paper":
        frame, root = "bins", np.eye(matrices.shape[1])
        emulators = paper_emulators(space, theta, matrices, **options)
    else:
        frame, root = _best_frame(space, theta, matrices)
        emulators = (fit(space, theta, _components(matrices, root), same_units=True, **options),)
    held_out = _held_out(emulators, root, matrices)
    others = (matrices.sum(0) - matrices) / (len(matrices) - 1)
    baseline = Scores.of(matrices, others).summary()
    record = {
        "method": emulators[0].info["method"],
        "preset": preset,
        "frame": frame,
        "components": [len(emulator.basis.vectors) for emulator in emulators],
        "diagnostics": _worst([emulator.info["diagnostics"] for emulator in emulators]),
        "cross_validation": held_out.summary()
        | {"kl": held_out.kl}
        | {f"mean_matrix_{name}": value for name, value in baseline.items()},
    }
    surface = EmulatedSurface(tuple(emulator.without_runs() for emulator in emulators))
    return CovarianceEmulator(space, theta, Frame.of(root), surface), record


def paper_emulators(
    space: Space, theta: np.ndarray, matrices: Float[np.ndarray, "n p p"], **options: Any
) -> tuple[Emulator, ...]:
    """Secs. 3.2-3.3: one basis for d and one for phi, and a zero-mean process for each mode."""
    bins = matrices.shape[1]
    families = np.split(_components(matrices, np.eye(bins)), [bins], axis=1)
    return tuple(
        fit(space, theta, family, preset="paper", components=PAPER_VARIANCE_CUT, **options)
        for family in families
        if family.size
    )


def _best_frame(space: Space, theta: np.ndarray, matrices: np.ndarray) -> tuple[str, np.ndarray]:
    """The root of the mean matrix whose whitened factors do best in leave-one-out.

    Neither root depends on any bin's units. Eigenvectors suit a covariance that changes in a few
    broad modes, and the Cholesky factor suits one that changes bin by bin.
    """

    def loss(candidate: tuple[str, np.ndarray]) -> float:
        components = _components(matrices, candidate[1])
        trial = fit(space, theta, components, same_units=True, method="map", progress=False)
        return float(_held_out((trial,), candidate[1], matrices).kl.mean())

    lower = np.linalg.cholesky(matrices.mean(0))
    return min([("cholesky", lower), ("eigenvectors", principal_root(lower))], key=loss)


def _held_out(emulators: tuple[Emulator, ...], root: np.ndarray, matrices: np.ndarray) -> Scores:
    components = np.hstack([emulator.leave_one_out().mean for emulator in emulators])
    roots = gcd.roots_in_frame(root, components)
    return Scores.of(matrices, roots @ roots.mT)


def _worst(runs: list[Any]) -> dict[str, Any] | None:
    """The sampler's diagnostics over all the emulators."""
    if runs[0] is None:
        return None
    rules: dict[str, Any] = {"r_hat": max, "ess": min, "divergences": sum}
    return runs[0] | {name: rule(run[name] for run in runs) for name, rule in rules.items()}


def _components(matrices: np.ndarray, root: np.ndarray) -> Float[np.ndarray, "n m"]:
    white = invert_root(root) @ np.linalg.cholesky(matrices)
    return gcd.pack(*jax.device_get(gcd.decompose(white @ white.mT)))
