import dataclasses

import pytest

import jaxemu
from jaxemu.cosmo.power.parameters import PowerParameters


@pytest.fixture(scope="session")
def camb():
    return jaxemu.load("camb")


@pytest.fixture
def point():
    """A cosmology in which no parameter has its default."""
    matter = {"omega_m": 0.1435, "omega_b": 0.0225, "omega_nu": 0.001, "h": 0.68}
    return matter | {"n_s": 0.96, "sigma_8": 0.8, "w_0": -0.9, "w_a": -0.2, "log10_T_agn": 7.9}


@pytest.fixture(scope="session")
def relabelled(camb):
    """`camb` without feedback, as a model with other free and held parameters."""

    def make(ranges, **options):
        parameters = PowerParameters(jaxemu.Space(ranges), **options)
        return dataclasses.replace(camb.gravity_only(), parameters=parameters)

    return make
