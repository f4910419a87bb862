from types import SimpleNamespace

import numpy as np
import pytest

import jaxemu

BINS = 8


def toy_covariance(theta):
    """An exponential kernel plus a rank-one term, in bins whose units span ten decades."""
    amplitude, length = np.moveaxis(np.asarray(theta, float), -1, 0)[..., None, None]
    x = np.linspace(0, 1, BINS)
    shape = np.exp(-abs(x - x[:, None]) / length) + amplitude * np.outer(1 - x, 1 - x)
    return amplitude**2 * shape * np.outer(1e-5 ** (2 * x), 1e-5 ** (2 * x))


def gaussian_mocks(matrices, count, seed=0):
    noise = np.random.default_rng(seed).normal(size=(len(matrices), count, matrices.shape[-1]))
    return noise @ np.linalg.cholesky(matrices).mT


@pytest.fixture(scope="package")
def toy():
    space = jaxemu.Space({"amplitude": (0.5, 2.0), "length": (0.2, 0.8)})
    grid = np.stack(np.meshgrid(*[np.linspace(0.02, 0.98, 4)] * 2), axis=-1).reshape(-1, 2)
    theta = space.from_unit(grid + np.random.default_rng(0).uniform(-0.02, 0.02, grid.shape))
    return SimpleNamespace(
        space=space,
        theta=theta,
        matrices=toy_covariance(theta),
        truth=toy_covariance,
        test=space.sample(12, seed=1),
        mocks=gaussian_mocks,
    )


@pytest.fixture(scope="package")
def from_matrices(toy):
    return jaxemu.fit_covariance(toy.space, toy.theta, toy.matrices, method="map", progress=False)


@pytest.fixture(scope="package")
def from_mocks(toy):
    mocks = gaussian_mocks(toy.matrices, 30)
    return jaxemu.fit_covariance(toy.space, toy.theta, realizations=mocks, mean=0, progress=False)


@pytest.fixture(scope="package")
def shear(reference):
    data = dict(np.load(reference / "shear_covariance" / "shear_covariance.npz"))
    space = jaxemu.Space(dict(zip(data["names"].tolist(), data["bounds"].tolist(), strict=True)))
    return SimpleNamespace(space=space, **data)
