import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

SWITCHES = {"reference": "JAXEMU_REFERENCE_DATA", "cosmosis": "JAXEMU_TEST_COSMOSIS"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    off = [marker for marker, variable in SWITCHES.items() if not os.environ.get(variable)]
    needing = [item for item in items if any(map(item.get_closest_marker, off))]
    config.hook.pytest_deselected(items=needing)
    items[:] = [item for item in items if item not in needing]


@pytest.fixture(scope="session")
def reference():
    return Path(os.environ[SWITCHES["reference"]])


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
