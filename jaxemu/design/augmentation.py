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
from jaxemu.emulator.emulator import Emulator
from jaxemu.gp import Hyperparameters
from jaxemu.gp.algebra import condition
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import spans

MAX_NEW_RUNS = 500
_PROBES = 512  # points over which the error is averaged
_CANDIDATES = 2048
_NEGLIGIBLE = 1e-3  # a kernel's share of the error, below which it has no say


def augment(
    emulator: Any, n: int, seed: int = 0, *, progress: bool = True
) -> Float[np.ndarray, "n d"]:
    """The `n` runs that cut the emulator's mean squared error over its domain the most.

    A Gaussian process's variance does not depend on the outputs, so the runs are chosen one after
    another, each as if those before it were done (Cohn 1996). The first few are the best few.
    A power spectrum counts as its `.emulator`.
    """
    emulator = require_engine(emulator, "Proposing runs")
    require_integer("The number of runs", n, 1, MAX_NEW_RUNS)
    require_integer("seed", seed, 0, 2**63)
    d, rng = len(emulator.space.names), np.random.default_rng(seed)
    # Stretched and clipped, so that the faces and corners are on offer too.
    candidates = np.unique((1.2 * sobol(_CANDIDATES, d, rng) - 0.1).clip(0, 1), axis=0)
    beliefs = _beliefs(emulator, candidates, sobol(_PROBES, d, rng))
    chosen: list[int] = []
    with progress_bar("Choosing runs", n, progress) as advance:
        for _ in range(n):
            gain = np.sum([belief.gain() for belief in beliefs], axis=0)
            gain[chosen] = -np.inf
            chosen.append(int(gain.argmax()))
            beliefs = [belief.after_run(chosen[-1]) for belief in beliefs]
            advance(1)
    return emulator.space.from_unit(candidates[chosen])


class _Belief(NamedTuple):
    """One kernel's posterior covariance, from each candidate to the probes and the candidates."""

    to_probes: Float[np.ndarray, "c p"]
    among: Float[np.ndarray, "c c"]  # before any new run; `learned` is what those take from it
    learned: Float[np.ndarray, "c new"]
    white: float
    importance: float

    def gain(self) -> Float[np.ndarray, " c"]:
        squares = np.einsum("cp,cp->c", self.to_probes, self.to_probes)
        return self.importance * squares / self._variance()

    def after_run(self, run: int) -> "_Belief":
        std = np.sqrt(self._variance()[run])
        effect = (self.among[run] - self.learned @ self.learned[run]) / std
        return self._replace(
            to_probes=self.to_probes - np.outer(effect, self.to_probes[run] / std),
            learned=np.column_stack([self.learned, effect]),
        )

    def _variance(self) -> Float[np.ndarray, " c"]:
        return np.maximum(self.among.diagonal() - (self.learned**2).sum(1), 0) + self.white


def _beliefs(emulator: Emulator, candidates: np.ndarray, probes: np.ndarray) -> list[_Belief]:
    layer, process, count = emulator.layers[0], emulator.gp, len(candidates)
    power = ((layer.basis.vectors / layer.basis.scale) ** 2).sum(1) * layer.uncertainty.value.scale
    noises = np.zeros((len(process.sizes), len(process.x)))
    noises = noises if emulator.runs is None else emulator.runs.weight_noise
    beliefs = []
    with jax.enable_x64():
        points = layer.regression.value[0].on_host(np.vstack([candidates, probes]))
        for group, (span, noise) in enumerate(zip(spans(process.sizes), noises, strict=True)):
            hyper = process.hyper[group]
            rows = np.asarray(_posterior(process.kernel, hyper, process.x, noise, points, count))
            white = float(hyper.white(len(process.x)) + np.median(noise))
            parts = rows[:, count:].copy(), rows[:, :count], np.empty((count, 0))
            beliefs.append(_Belief(*parts, white, float(power[span].sum())))
    errors = np.array([belief.importance * abs(belief.among.trace()) for belief in beliefs])
    return [beliefs[i] for i in np.flatnonzero(errors >= _NEGLIGIBLE * errors.max())]


@jax.jit(static_argnums=(0, 5))
def _posterior(
    kernel: str, hyper: Hyperparameters, x: jax.Array, noise: jax.Array, points: jax.Array, top: int
) -> jax.Array:
    """The posterior covariance of the `top` first points with all of them."""
    profile = PROFILES[kernel]
    whitener = condition(hyper.training_covariance(profile, x, noise), noise).whitener
    known = matmul(whitener, hyper.covariance(profile, x, points))
    return hyper.covariance(profile, points[:top], points) - matmul(known[:, :top].T, known)
