"""A small neural network: the learned part of an input map, or the mean of the processes."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul, product
from jaxemu._jax.tracing import AnyArray
from jaxemu.core.stored import Stored


class Network(Stored, kind="network"):
    """Dense layers with the smooth activation x sigmoid(x) between them, plus a linear term.

    The arrays of an ensemble have a leading axis over its members.
    """

    matrices: tuple[Float[AnyArray, "*members _inputs _outputs"], ...]
    biases: tuple[Float[AnyArray, "*members _outputs"], ...]
    linear: Float[AnyArray, "*members inputs outputs"]

    @classmethod
    def random(cls, widths: Sequence[int], rng: np.random.Generator) -> "Network":
        """A start for training, with layers of these widths from the inputs to the outputs."""
        shapes = list(itertools.pairwise(widths))
        matrices = tuple(rng.normal(size=shape) / np.sqrt(shape[0]) for shape in shapes)
        biases = tuple(np.zeros(width) for width in widths[1:])
        return cls(matrices, biases, np.zeros((widths[0], widths[-1])))

    def __call__(self, x: Float[AnyArray, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        hidden = x
        for matrix, bias in zip(self.matrices[:-1], self.biases[:-1], strict=True):
            hidden = jax.nn.silu(matmul(hidden, matrix) + bias)
        return matmul(hidden, self.matrices[-1]) + self.biases[-1] + matmul(x, self.linear)

    def of_members(self, x: Float[AnyArray, "*batch inputs"]) -> Float[Array, "members *batch q"]:
        """The outputs of each member of an ensemble."""
        return jax.vmap(Network.__call__, (0, None))(self, x)

    def after(self, matrix: Float[AnyArray, "new inputs"]) -> "Network":
        """The network that gives `self(x @ matrix)`."""
        first, *others = self.matrices
        return Network((product(matrix, first), *others), self.biases, product(matrix, self.linear))

    def then(self, matrix: Float[AnyArray, "outputs new"], shift: Any = 0.0) -> "Network":
        """The network that gives `self(x) @ matrix + shift`."""
        matrices = (*self.matrices[:-1], product(self.matrices[-1], matrix))
        biases = (*self.biases[:-1], product(self.biases[-1], matrix) + shift)
        return Network(matrices, biases, product(self.linear, matrix))
