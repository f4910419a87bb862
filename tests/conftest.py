import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

REFERENCE_VARIABLE = "JAXEMU_REFERENCE_DATA"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if os.environ.get(REFERENCE_VARIABLE):
        return
    needing = [item for item in items if item.get_closest_marker("reference")]
    config.hook.pytest_deselected(items=needing)
    items[:] = [item for item in items if item not in needing]


@pytest.fixture(scope="session")
def reference():
    return Path(os.environ[REFERENCE_VARIABLE])


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
