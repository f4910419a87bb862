"""Training the network that may serve as the processes' mean.

A kernel has one set of length scales for the whole domain. A network has no such limit, so with
hundreds of runs it can learn what the processes miss. Further networks are each trained
without one fold of the runs, and their errors say how far to trust it (`conditioning`).
"""

from collections.abc import Sequence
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
FEWEST_RUNS = 201
MEMBERS = 2
FOLDS = 6
HIDDEN = (64, 64, 64)
MOST_COMPONENTS = 64
BATCH = 128
STEPS_PER_RUN = 6
STEPS = (3000, 30_000)  # the fewest and the most
LEARNING_RATE = 0.03
WEIGHT_DECAY = 0.01
_SMALL_HIDDEN = (32, 32)  # for `regression`
_WARM_UP = 100  # steps
_FIRST_OUTPUT = 0.1  # the size of the outputs before training

# The ensemble is trained only if a brief trial, averaged with the processes, leaves less than this
# share of their squared error.
_TRIAL_SHARE = 0.9
_TRIAL_STEPS = 1500
_TRIAL_RUNS = 2048  # that the processes have in this trial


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

    if not _shows_promise(without(0, _TRIAL_STEPS), folds == 0, estimate, training):
        return None
    steps = int(np.clip(STEPS_PER_RUN * len(x), *STEPS))
    count = FOLDS + MEMBERS  # a fold past the last holds no runs
    networks = []
    with progress("Training networks", count, show) as advance, ThreadPoolExecutor() as pool:
        for network in pool.map(without, range(count), [steps] * count):
            networks.append(network)
            advance(1)
    return Ensemble(stacked(networks[FOLDS:]), stacked(networks[:FOLDS]), folds)


def _shows_promise(
    trial: Network, unseen: np.ndarray, estimate: Estimate, training: Training
) -> bool:
    """Whether some average of the `trial` and the processes is clearly better on `unseen` runs."""
    rows = chosen_runs(len(unseen), _TRIAL_RUNS)
    training = training.rows(rows).leading(sum(estimate.sizes))
    inflation = estimate.inflation_of(sum(estimate.sizes))
    by_processes = estimate.held_out(training).inflated(training.weights, inflation).mean[0]
    by_network = np.asarray(trial(estimate.inputs.on_host(training.unit)))
    size = np.sqrt(training.importance) * unseen[rows, None]
    missed = size * (training.weights - by_processes)
    change = size * (by_network[:, : size.shape[1]] - by_processes)
    share = np.clip((missed * change).sum() / (change**2).sum(), 0, 1)
    return ((missed - share * change) ** 2).sum() < _TRIAL_SHARE * (missed**2).sum()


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
    start = Network.random([x.shape[1], *hidden, len(training.eigenvalues)], rng)
    start = start.then(_FIRST_OUTPUT * np.eye(len(training.eigenvalues)))
    # The network gives each weight times its component's size, so that its errors are the outputs'.
    size = np.sqrt(training.eigenvalues / training.eigenvalues[0]).clip(1e-6)
    data = x, training.weights * size, 1 / (1 + training.noise)
    with jax.enable_x64(False):
        start, data = jax.tree.map(np.float32, (start, data))
        key = jax.random.key(rng.integers(2**31))
        network = _descend(start, data, np.resize(np.int32(rows), len(x)), len(rows), steps, key)
    network = jax.tree.map(lambda leaf: np.asarray(leaf, float), network)
    return network.then(np.diag(1 / size))


@jax.jit
def _descend(
    start: Network, data: tuple[Array, ...], rows: Array, count: int, steps: int, key: Array
) -> Network:
    """Muon (Jordan et al. 2024) with a cosine decay, on batches of the first `count` rows."""
    import optax  # it takes a while to import, and most fits do not need it

    def rate(step: Any) -> Array:
        return (
            LEARNING_RATE
            * jnp.cos(jnp.pi / 2 * step / steps) ** 2
            * jnp.minimum(1, (1 + step) / _WARM_UP)
        )

    optimiser = optax.contrib.muon(rate, weight_decay=WEIGHT_DECAY)

    def loss(network: Network, x: Array, targets: Array, importance: Array) -> Array:
        # The mean of each run's rms error, which a few extreme runs cannot dominate
        return jnp.sqrt((importance * (network(x) - targets) ** 2).sum(1) + 1e-12).mean()

    def step(index: Array, state: tuple[Network, Any]) -> tuple[Network, Any]:
        network, moments = state
        batch = rows[jax.random.randint(jax.random.fold_in(key, index), (BATCH,), 0, count)]
        gradient = jax.grad(loss)(network, *(array[batch] for array in data))
        updates, moments = optimiser.update(gradient, moments, network)
        return optax.apply_updates(network, updates), moments

    return jax.lax.fori_loop(0, steps, step, (start, optimiser.init(start)))[0]
