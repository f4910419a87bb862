"""The user's models and functions, as constants of a jitted program."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxemu.covariance.emulator import CovarianceEmulator
from jaxemu.emulator.emulator import Emulator

EMULATORS = (Emulator, CovarianceEmulator)

Named = Mapping[str, Any]


@jax.tree_util.register_static
class Opaque:
    """Any object as a constant of a jitted function, which is compiled once for that object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.value is self.value


def own_parameters(model: Any, params: Named) -> Named:
    """Those that an emulator's space names. Any other model gets them all, and checks them."""
    if isinstance(model, EMULATORS):
        return {name: params[name] for name in model.space.names}
    return params
