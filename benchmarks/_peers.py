"""Other codes, each ready to be called on a problem of the same size as ours."""

import jax
import jax.numpy as jnp
import numpy as np

REDSHIFT = 0.5


def cosmopower(rows=1, probe="mpk_nonlin"):
    """Its network of 420 wavenumbers at one redshift, and rows of parameters for it."""
    from cosmopower_jax.cosmopower_jax import CosmoPowerJAX

    feedback = [2.6, 0.7] if probe == "mpk_nonlin" else []
    centre = np.array([0.022, 0.12, 0.7, 0.96, 3.0, *feedback, REDSHIFT])
    theta = centre * np.random.default_rng(0).uniform(0.98, 1.02, (rows, len(centre)))
    return CosmoPowerJAX(probe=probe).predict, theta


def jitted_cosmopower(probe="mpk_nonlin"):
    network, theta = cosmopower(probe=probe)
    compiled, row = jax.jit(network), jnp.asarray(theta[0])
    return lambda: compiled(row)


def scikit_learn(theta, y, components=10, leading=10, starts=(1e-2,), searched=1000):
    """One anisotropic kernel for the leading components of y: a function to the mean and error.

    The kernel is optimised on the `leading` components of `searched` runs, from each of `starts`
    for the noise. It is then conditioned on all the runs.
    """
    from sklearn.decomposition import PCA
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    low, width = theta.min(0), np.ptp(theta, axis=0)
    unit = (theta - low) / width
    basis = PCA(min(components, len(y) - 1, y.shape[1])).fit(y)
    scores = basis.transform(y)
    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(theta.shape[1]), (0.1, 1e3))

    def searched_from(noise):
        search = GaussianProcessRegressor(
            kernel + kernels.WhiteKernel(noise, (1e-10, 10)), normalize_y=True
        )
        return search.fit(unit[:searched], scores[:searched, :leading])

    search = max(map(searched_from, starts), key=lambda own: own.log_marginal_likelihood_value_)
    process = GaussianProcessRegressor(search.kernel_, optimizer=None, normalize_y=True)
    process.fit(unit, scores)

    def predict(points):
        weights, std = process.predict((points - low) / width, return_std=True)
        weights, std = (array.reshape(len(points), -1) for array in (weights, std))
        return basis.inverse_transform(weights), np.sqrt(std**2 @ basis.components_**2)

    return predict


def plain_network(theta, y, steps=20_000):
    """The mean of two networks of 3 x 96 SiLU units on 40 components, trained by AdamW."""
    import equinox as eqx
    import optax

    centre, spread = theta.mean(0), theta.std(0)
    axes = np.linalg.svd(y - y.mean(0), full_matrices=False)[2][:40]
    scores = (y - y.mean(0)) @ axes.T
    size = scores[:, 0].std()
    x, target = jnp.asarray((theta - centre) / spread), jnp.asarray(scores / size)
    optimiser = optax.adamw(optax.cosine_decay_schedule(3e-3, steps), weight_decay=0.1)

    def trained(key):
        network = eqx.nn.MLP(x.shape[1], len(axes), 96, 3, jax.nn.silu, key=key)
        start, rest = eqx.partition(network, eqx.is_array)

        def loss(arrays, rows):
            missed = jax.vmap(eqx.combine(arrays, rest))(x[rows]) - target[rows]
            return jnp.sqrt((missed**2).sum(1) + 1e-12).mean()

        def step(state, key):
            arrays, moments = state
            gradient = jax.grad(loss)(arrays, jax.random.randint(key, (128,), 0, len(x)))
            updates, moments = optimiser.update(gradient, moments, arrays)
            return (optax.apply_updates(arrays, updates), moments), None

        state = start, optimiser.init(start)
        return eqx.combine(jax.lax.scan(step, state, jax.random.split(key, steps))[0][0], rest)

    networks = [trained(jax.random.key(seed)) for seed in (0, 1)]

    def predict(points):
        found = np.mean([jax.vmap(own)((points - centre) / spread) for own in networks], axis=0)
        return y.mean(0) + size * found @ axes

    return predict


def ese(n, d, seed=0):
    from smt.sampling_methods import LHS

    return LHS(xlimits=np.tile([0.0, 1.0], (d, 1)), criterion="ese", seed=seed)(n)
