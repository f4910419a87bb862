import numpy as np
import pytest

from jaxemu import Space


@pytest.fixture
def space():
    return Space({"a": (0, 10), "b": (0, 1)})


@pytest.fixture
def theta():
    return np.stack([np.arange(6.0), np.linspace(0.1, 0.9, 6)], axis=1)
