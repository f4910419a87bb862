"""Where to run the simulator: space-filling designs, and the next runs for a fitted emulator."""

from jaxemu.design.augmentation import augment
from jaxemu.design.criteria import (
    AverageDistance,
    Criterion,
    Entropy,
    IntegratedError,
    Maximin,
    Projection,
    smallest_distance,
)
from jaxemu.design.generation import generate
from jaxemu.design.hypercubes import is_latin_hypercube, is_orthogonal_array, is_symmetric

__all__ = [
    "AverageDistance",
    "Criterion",
    "Entropy",
    "IntegratedError",
    "Maximin",
    "Projection",
    "augment",
    "generate",
    "is_latin_hypercube",
    "is_orthogonal_array",
    "is_symmetric",
    "smallest_distance",
]
