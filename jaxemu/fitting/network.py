"""Training the network that may serve as the processes' mean.

A kernel has one set of length scales for the whole domain. A network has no such limit, so
it can learn what the processes miss. Further networks are each trained
without one fold of the runs, and their errors say how far to trust it (`conditioning`).
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemu.core.progress import progress
from jaxemu.fitting.estimate import TINY, Estimate, Training
from jaxemu.gp.hold_outs import folds_of
from jaxemu.gp.network import Network
from jaxemu.gp.uncertainty import chosen_runs, stacked

# These are settings, with no derivation. `python -m benchmarks suites` shows what they achieve.
FEWEST_RUNS = 30
MEMBERS = 2
FOLDS = 6
HIDDEN = (64, 64, 64)
MOST_COMPONENTS = 64
STEPS_PER_RUN = 10
STEPS = (3000, 30_000)  # the fewest and the most
_SMALL_HIDDEN = (32, 32)  # for `regression`
_WARM_UP = 100  # steps
_FIRST_OUTPUT = 0.1  # the size of the outputs before training
_PADDING = (128, 16)  # of the runs and the components, so that fits share a compiled program

# No network is tried if the processes' error is under LEAST_ERROR / runs of the outputs' spread.
LEAST_ERROR = 0.3
# After a brief trial, the network's error must be under this many times that of the processes,
_TRIAL_ERROR = 2.0
_TRIAL_DIFFERENCE = 0.5  # and the two must differ by this much of it, or both just follow the noise
_TRIAL_STEPS = 2000
_TRIAL_RUNS = 2048  # that the processes have in this trial


class Optimiser(NamedTuple):
    """The settings of one of optax's optimisers."""

    is_muon: bool
    rate: float
    weight_decay: float
    batch: int


# Muon (Jordan et al. 2024) follows many runs more closely, but it overfits a few.
FOR_FEW_RUNS = Optimiser(is_muon=False, rate=0.01, weight_decay=0.1, batch=64)
FOR_MANY_RUNS = Optimiser(is_muon=True, rate=0.03, weight_decay=0.01, batch=128)
MANY_RUNS = 150


class Ensemble(NamedTuple):
    """Networks from the kernel's coordinates to the weights."""

    members: Network  # trained on all the runs
    checks: Network  # one for each fold
    unseen_by: Int[np.ndarray, " n"]  # for each run, the check that was trained without it


def ensemble(estimate: Estimate, training: Training, seed: int, show: bool) -> Ensemble | None:
    """The trained networks, or None if a network shows no promise on these runs."""
    x = estimate.inputs.on_host(training.unit)
    # Features have seen every run, and the network finds its own.
    plain = np.eye(x.shape[1], x.shape[1] - estimate.inputs.feature_count)
    folds = folds_of(training.hold_outs, FOLDS, seed)[0]

    def without(fold: int, steps: int) -> Network:
        rows = np.flatnonzero(folds != fold)
        return trained(x @ plain, training, rows, HIDDEN, steps, [seed, fold]).after(plain)

    if not _shows_promise(lambda: without(0, _TRIAL_STEPS), folds == 0, estimate, training):
        return None
    steps = int(np.clip(STEPS_PER_RUN * len(x), *STEPS))
    count = FOLDS + MEMBERS  # a fold past the last holds no runs
    networks = []
    pool = ThreadPoolExecutor(os.cpu_count())  # each thread holds a copy of the runs
    with progress("Training networks", count, show) as advance, pool:
        for network in pool.map(without, range(count), [steps] * count):
            networks.append(network)
            advance(1)
    return Ensemble(stacked(networks[FOLDS:]), stacked(networks[:FOLDS]), folds)


def _shows_promise(
    trial: Callable[[], Network], unseen: np.ndarray, estimate: Estimate, training: Training
) -> bool:
    """Whether a network that is trained without the `unseen` runs comes near the processes."""
    rows = chosen_runs(len(unseen), _TRIAL_RUNS)
    training = training.rows(rows).leading(sum(estimate.sizes))
    by_processes = estimate.honestly_held_out(training).mean[0]

    def sizes(errors: np.ndarray) -> Float[np.ndarray, " runs"]:
        return np.sqrt((training.importance * errors**2).sum(1))

    missed = sizes(training.weights - by_processes)
    if np.hypot.reduce(missed) < LEAST_ERROR / len(unseen) * np.hypot.reduce(
        sizes(training.weights)
    ):
        return False
    x = estimate.inputs.on_host(training.unit)
    by_network = np.asarray(trial()(x))[:, : by_processes.shape[1]]
    usual = missed[unseen[rows]].mean()
    error = sizes(by_network - training.weights)[unseen[rows]].mean()
    difference = sizes(by_network - by_processes)[unseen[rows]].mean()
    return (
        error < _TRIAL_ERROR * max(usual, missed.mean()) and difference > _TRIAL_DIFFERENCE * usual
    )


def regression(
    x: Float[np.ndarray, "n f"], y: Float[np.ndarray, "n m"], seed: int, steps: int
) -> Network:
    """A small network that roughly follows `y`, at points `x` of the centred unit cube."""
    centre = y.mean(0)
    size = (y - centre).std() + TINY
    rows = np.arange(len(x))
    samples = Training(x, (y - centre) / size, np.ones(y.shape[1]), 0 * y, rows[None])
    found = trained(x, samples, rows, _SMALL_HIDDEN, steps, [seed])
    return found.then(size * np.eye(y.shape[1]), centre)


def trained(
    x: Float[np.ndarray, "n f"],
    training: Training,
    rows: Int[np.ndarray, " rows"],
    hidden: Sequence[int],
    steps: int,
    seed: Sequence[int],
) -> Network:
    """A network from `x`, in the centred unit cube, to the weights, fitted to these `rows`."""
    rng = np.random.default_rng(seed)
    count = len(training.eigenvalues)
    padding = [
        (0, -length % multiple) for length, multiple in zip((len(x), count), _PADDING, strict=True)
    ]
    padded = count + padding[1][1]
    start = Network.random([x.shape[1], *hidden, padded], rng).then(_FIRST_OUTPUT * np.eye(padded))
    # The network gives each weight times its component's size, so that its errors are the outputs'.
    size = np.sqrt(training.eigenvalues / training.eigenvalues[0]).clip(1e-6)
    inputs = np.pad(x, [padding[0], (0, 0)])
    data = (
        inputs,
        np.pad(training.weights * size, padding),
        np.pad(1 / (1 + training.noise), padding),
    )
    settings = FOR_FEW_RUNS if len(x) < MANY_RUNS else FOR_MANY_RUNS
    with jax.enable_x64(False):
        start, data = jax.tree.map(np.float32, (start, data))
        key = jax.random.key(rng.integers(2**31))
        listed = np.resize(np.int32(rows), len(inputs))
        network = _descend(settings, start, data, listed, len(rows), steps, key)
    network = jax.tree.map(lambda leaf: np.asarray(leaf, float), network)
    return network.then(np.eye(padded, count) / size)


@jax.jit(static_argnums=0)
def _descend(
    settings: Optimiser,
    start: Network,
    data: tuple[Array, ...],
    rows: Array,
    count: int,
    steps: int,
    key: Array,
) -> Network:
    """Gradient descent with a cosine decay, on batches from the first `count` of the `rows`."""
    import optax  # it takes a while to import, and most fits do not need it

    def rate(step: Any) -> Array:
        return (
            settings.rate
            * jnp.cos(jnp.pi / 2 * step / steps) ** 2
            * jnp.minimum(1, (1 + step) / _WARM_UP)
        )

    method = optax.contrib.muon if settings.is_muon else optax.adamw
    optimiser = method(rate, weight_decay=settings.weight_decay)

    def loss(network: Network, x: Array, targets: Array, importance: Array) -> Array:
        # The mean of each run's rms error, which a few extreme runs cannot dominate
        return jnp.sqrt((importance * (network(x) - targets) ** 2).sum(1) + 1e-12).mean()

    def step(index: Array, state: tuple[Network, Any]) -> tuple[Network, Any]:
        network, moments = state
        batch = rows[
            jax.random.randint(jax.random.fold_in(key, index), (settings.batch,), 0, count)
        ]
        gradient = jax.grad(loss)(network, *(array[batch] for array in data))
        updates, moments = optimiser.update(gradient, moments, network)
        return optax.apply_updates(network, updates), moments

    return jax.lax.fori_loop(0, steps, step, (start, optimiser.init(start)))[0]
