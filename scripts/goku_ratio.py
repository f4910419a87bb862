"""The ratio of Goku's simulations to HMcode, learned one snapshot at a time.

What N-body gravity and resolution do to a spectrum depends mostly on that spectrum, and little on
the redshift or the cosmology that led to it. So each run's six snapshots count as six examples:

1. A Gaussian process predicts high fidelity over the cheap runs, from a cheap snapshot's principal
   components. That brings every cheap run to high fidelity.
2. Networks predict the ratio to HMcode, from the components of HMcode's snapshot and the cosmology.
   Each is trained without one fold of the runs.
3. One network of the cosmology alone learns their mean from free samples. It is the model's mean.
4. `jaxemu.fit` takes what is left of the runs, as the networks that did not see them predict them.
   Its processes correct the mean, and give the error bars.

The networks' inputs and sizes were chosen on cheap runs alone. The inputs of step 1 were chosen by
leave-one-out on the high-fidelity runs.
"""

import dataclasses
from typing import NamedTuple

import camb_runs
import jax
import numpy as np
from goku_runs import DOMAIN
from goku_tables import Z
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from jaxemu._jax.precision import Float64
from jaxemu.basis import Basis
from jaxemu.cosmo.quantities import dark_energy_share
from jaxemu.emulator.layer import Layer
from jaxemu.fitting import network
from jaxemu.fitting.estimate import Training
from jaxemu.gp.process import GaussianProcess, Hyperparameters, InputMap
from jaxemu.gp.uncertainty import Uncertainty, stacked

CHEAP_COMPONENTS = 16  # the inputs of step 1
HMCODE_COMPONENTS = 6  # those of step 2
EARLIER = np.array([1, 0.6, 0.3, 0.1])  # dark energy's share is an input at these fractions of a
FOLDS = 5
FREE_SAMPLES = 16_384
ERROR_MODES = 12  # of step 1


class Size(NamedTuple):
    components: int
    hidden: tuple[int, ...]
    steps: int


OF_SNAPSHOTS = Size(32, (64, 64, 64), 12_000)
OF_COSMOLOGIES = Size(64, (96, 96, 96), 30_000)


class Components(NamedTuple):
    """The leading principal components of some rows."""

    mean: np.ndarray
    sizes: np.ndarray
    axes: np.ndarray

    @classmethod
    def of(cls, rows, count):
        rows = rows.reshape(-1, rows.shape[-1])
        _, sizes, axes = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
        return cls(rows.mean(0), sizes[:count] / len(rows) ** 0.5, axes[:count])

    def weights(self, rows):
        return (rows - self.mean) @ self.axes.T / self.sizes

    @property
    def vectors(self):
        return self.sizes[:, None] * self.axes


def with_time(snapshots, scale):
    """Inputs (runs, z, ...) with ln(1 + z) as one more."""
    time = np.broadcast_to(np.log1p(Z)[:, None], (*snapshots.shape[:2], 1))
    return np.concatenate([snapshots, scale * (time - time.mean())], axis=-1)


def to_high_fidelity(cheap, rows, high):
    """Step 1: every run at high fidelity, and the errors at the `rows` when each is left out."""
    basis = Components.of(cheap, CHEAP_COMPONENTS)
    x = with_time(basis.weights(cheap) * np.sqrt(basis.sizes / basis.sizes[0]), 0.5)
    known = x[rows].reshape(-1, x.shape[-1])
    ratios = (high - cheap[rows]).reshape(len(known), -1)

    def kernel(points, length):
        r = np.sqrt(5) * cdist(points, known) / length
        return 1 + (1 + r + r**2 / 3) * np.exp(-r)

    def inverse(logs):
        return np.linalg.inv(kernel(known, np.exp(logs[0])) + np.exp(logs[1]) * np.eye(len(known)))

    def left_out(logs):
        """The errors at each run's snapshots, which are left out together."""
        matrix = inverse(logs)
        blocks = np.arange(len(known)).reshape(len(rows), -1)
        alpha = matrix @ ratios
        return np.linalg.solve(matrix[blocks[:, :, None], blocks[:, None]], alpha[blocks])

    logs = minimize(
        lambda logs: np.log(abs(left_out(logs)).mean()), [1.0, -6.0], method="Nelder-Mead", tol=0.02
    ).x
    predicted = kernel(x.reshape(-1, x.shape[-1]), np.exp(logs[0])) @ inverse(logs) @ ratios
    result = cheap + predicted.reshape(cheap.shape)
    result[rows] = high
    return result, left_out(logs)


def trained(x, y, size, seed):
    """A network from the inputs to the outputs' weights, and the components that those are of."""
    x, y = (rows.reshape(-1, rows.shape[-1]) for rows in (x, y))
    basis = Components.of(y, size.components)
    weights = basis.weights(y)
    rows = np.arange(len(x))
    examples = Training(x, weights, basis.sizes**2, 0 * weights, rows[None])
    return network.trained(x, examples, rows, size.hidden, size.steps, [seed]), basis


def network_layer(space, found, basis, errors):
    """A layer whose weights are the network's, with a constant error like these `errors`."""
    count = len(space.names)
    x = np.zeros((1, count))
    no_kernel = Hyperparameters(np.zeros((1, count)), np.zeros(1), np.zeros((1, 3)), np.zeros(1))
    alpha = (np.asarray(found(x)),)  # unused without a kernel, but a layer is known by it
    trend = np.zeros(((count + 1) ** 2, len(basis.sizes)))
    process = GaussianProcess(x, no_kernel, alpha, trend, "matern52", stacked([found]))
    no_error = Uncertainty(x, np.zeros((1, 1, 1)), np.zeros(len(basis.sizes)), None)
    _, sizes, axes = np.linalg.svd(errors / len(errors) ** 0.5, full_matrices=False)
    modes = sizes[:, None] * axes
    return Layer(
        space,
        Basis(basis.mean, np.ones(1), basis.vectors),
        modes[:ERROR_MODES],
        np.hypot.reduce(modes[ERROR_MODES:]),
        Float64((InputMap.of_warps(np.zeros(count)), process)),
        Float64(no_error),
    ).restore()


@jax.enable_x64()
def ratio_emulator(baseline, family, k, theta, cheap, rows, high):
    """The emulator of P over the `baseline`, on the runs' grid. `theta[rows]` have `high` too."""
    runs = len(theta)
    # A quarter of the free samples are near runs, so that they are as dense where the runs are.
    rng = np.random.default_rng(0)
    between = rng.uniform(0, 0.3, (FREE_SAMPLES // 4, 1))
    first, second = theta[rng.integers(runs, size=(2, len(between)))]
    free = camb_runs.sobol_design(DOMAIN, FREE_SAMPLES - len(between), [], seed=3)
    points = np.r_[theta, first + between * (second - first), free]
    values = baseline.parameters.values(points)
    space, columns = family.inputs(family.every_input, values)
    unit = space.to_unit(columns) - 0.5
    ln_hmcode = np.log(baseline(points, k, Z, "h/Mpc"))

    a = EARLIER / (1 + Z[:, None])
    history = dark_energy_share(
        a, *(values[name][:, None, None] for name in ("Omega_m", "w_0", "w_a"))
    )
    shapes = Components.of(ln_hmcode[:runs], HMCODE_COMPONENTS).weights(ln_hmcode)
    cosmology = np.repeat(unit[:, None], len(Z), axis=1)
    x = with_time(np.concatenate([shapes / 4, history - 0.3, cosmology], axis=-1), 0.7)

    simulated, errors_of_step_1 = to_high_fidelity(cheap, rows, high)
    ratios = simulated - ln_hmcode[:runs]
    folds = rng.permutation(runs) % FOLDS
    each = []
    for fold in range(FOLDS):
        found, basis = trained(x[:runs][folds != fold], ratios[folds != fold], OF_SNAPSHOTS, fold)
        each.append(basis.mean + np.asarray(found(x)) @ basis.vectors)
    mean = np.mean(each, axis=0).reshape(len(points), -1)
    unseen = np.array([each[fold][run] for run, fold in enumerate(folds)])

    found, basis = trained(unit, mean, OF_COSMOLOGIES, FOLDS)
    lost = mean - basis.mean - np.asarray(found(unit)) @ basis.vectors
    errors = errors_of_step_1, ratios - unseen, lost
    print("Mean errors of steps 1 to 3:", *(f"{abs(own).mean():.3%}" for own in errors))
    left = ratios - unseen + lost[:runs].reshape(ratios.shape)
    at_runs = {name: column[:runs] for name, column in columns.items()}
    rest = family.fit(
        family.every_input, at_runs, left, kernel="matern52", kernels=1, components=24
    )
    layer = network_layer(space, found, basis, errors_of_step_1.reshape(len(rows), -1))
    return dataclasses.replace(rest, layers=(*rest.layers, layer))
