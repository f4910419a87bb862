"""The next runs for a fitted emulator."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxemu._jax.precision import matmul
from jaxemu.core.checks import require_integer
from jaxemu.core.model import require_engine
from jaxemu.core.progress import progress as progress_bar
from jaxemu.design.generation import sobol
from jaxemu.emulator.layer import Layer
from jaxemu.gp import Hyperparameters
from jaxemu.gp.algebra import condition
from jaxemu.gp.hold_outs import spread_runs
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import spans

MAX_NEW_RUNS = 500
_PROBES = 512  # points over which the error is averaged
_CANDIDATES = 2048  # points among which the new runs are chosen
_MOST_KNOWN = 2000  # runs on which the variance is conditioned, since it costs their cube
_NEGLIGIBLE = 1e-3  # a kernel is ignored if its error is under this fraction of the largest


def augment(
    emulator: Any, n: int, seed: int = 0, *, progress: bool = True
) -> Float[np.ndarray, "n d"]:
    """The `n` runs that cut the emulator's mean squared error over its domain the most.

    A Gaussian process's variance does not depend on the outputs. So the runs are chosen one after
    another, each as if those before it were done (Cohn 1996), and any first few can be used alone.
    They are physical values in the order of `space.names`. A power spectrum counts as its
    `.emulator`. Of more than 2,000 runs, those that cover the domain best stand for the rest.
    """
    emulator = require_engine(emulator, "Proposing runs")
    require_integer("The number of runs", n, 1, MAX_NEW_RUNS)
    require_integer("seed", seed, 0, 2**63)
    d = len(emulator.space.names)
    rng = np.random.default_rng(seed)
    # Candidates reach 10% past each face and are clipped, so that some lie on faces and corners.
    candidates = np.unique((1.2 * sobol(_CANDIDATES, d, rng) - 0.1).clip(0, 1), axis=0)
    candidates = emulator.space.spread(candidates)
    probes = emulator.space.spread(sobol(_PROBES, d, rng))
    fitted = {0: (None, None)} if emulator.runs is None else emulator.runs.of_layers()
    kernels = [
        kernel
        for index, (_, noise) in fitted.items()
        for kernel in _posteriors(emulator.layers[index], noise, candidates, probes)
    ]
    chosen: list[int] = []
    with progress_bar("Choosing runs", n, progress) as advance:
        for _ in range(n):
            gain = np.sum([kernel.gain() for kernel in kernels], axis=0)
            gain[chosen] = -np.inf
            chosen.append(int(gain.argmax()))
            kernels = [kernel.after_run(chosen[-1]) for kernel in kernels]
            advance(1)
    return emulator.space.from_unit(candidates[chosen])


class _KernelPosterior(NamedTuple):
    """One kernel's posterior covariance, from each of c candidates to p probes and to the rest."""

    to_probes: Float[np.ndarray, "c p"]
    among: Float[np.ndarray, "c c"]  # before any new run
    explained: Float[np.ndarray, "c new"]  # the new runs take explained @ explained.T from `among`
    noise: float  # the variance of a new run's noise
    importance: float  # the squared error in the outputs, for a unit of this kernel's variance

    def gain(self) -> Float[np.ndarray, " c"]:
        """How much a run at each candidate would lower the squared error at the probes."""
        squares = np.einsum("cp,cp->c", self.to_probes, self.to_probes)
        return self.importance * squares / self._variance()

    def after_run(self, run: int) -> "_KernelPosterior":
        """The posterior with one more run, at that candidate."""
        std = np.sqrt(self._variance()[run])
        effect = (self.among[run] - self.explained @ self.explained[run]) / std
        to_probes = self.to_probes - np.outer(effect, self.to_probes[run] / std)
        return self._replace(to_probes=to_probes, explained=np.c_[self.explained, effect])

    def _variance(self) -> Float[np.ndarray, " c"]:
        return np.maximum(self.among.diagonal() - (self.explained**2).sum(1), 0) + self.noise


def _posteriors(
    layer: Layer, known_noise: np.ndarray | None, unit: np.ndarray, probes: np.ndarray
) -> list[_KernelPosterior]:
    """The posterior at the candidates `unit`, for each kernel whose error is not negligible."""
    process = layer.process
    count = len(unit)
    importance = layer.basis.eigenvalues * layer.uncertainty.value.scale
    runs = np.asarray(process.x if layer.design is None else layer.design)
    kept = spread_runs(runs[:, : unit.shape[1]], _MOST_KNOWN, candidates=len(runs))
    x = runs[kept]
    kernels = []
    with jax.enable_x64():
        points = layer.input_map.on_host(np.vstack([unit, probes]))
        for i, span in enumerate(spans(process.sizes)):
            hyper = process.hyper[i]
            known = np.zeros(len(runs)) if known_noise is None else known_noise[i]
            rows = np.asarray(_covariance(process.kernel, hyper, x, known[kept], points, count))
            noise = float(hyper.white(len(x)) + np.median(known))
            blocks = rows[:, count:].copy(), rows[:, :count], np.empty((count, 0))
            kernels.append(_KernelPosterior(*blocks, noise, float(importance[span].sum())))
    errors = np.array([kernel.importance * abs(kernel.among.trace()) for kernel in kernels])
    return [kernels[i] for i in np.flatnonzero(errors >= _NEGLIGIBLE * errors.max())]


@jax.jit(static_argnums=(0, 5))
def _covariance(
    kernel: str, hyper: Hyperparameters, x: jax.Array, noise: jax.Array, points: jax.Array, top: int
) -> jax.Array:
    """The posterior covariance of the first `top` points with all of them, given runs at `x`."""
    profile = PROFILES[kernel]
    whitener = condition(hyper.of_runs(profile, x, noise), noise).whitener
    known = matmul(whitener, hyper.covariance(profile, x, points))
    return hyper.covariance(profile, points[:top], points) - matmul(known[:, :top].T, known)
