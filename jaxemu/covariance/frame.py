"""The fixed linear map between the user's bins and the coordinates that are emulated."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.linalg import solve_triangular

from jaxemu._jax.precision import matmul
from jaxemu.core.stored import Stored
from jaxemu.covariance import gcd
from jaxemu.numerics import linalg


class Frame(Stored, kind="covariance-frame"):
    """The covariance of the k bins is root @ G @ root.T, where G has the emulated factors.

    The bins' units and their near-degeneracy live here and are dealt with once, in float64.
    That leaves G near the identity, which float32 can hold.
    """

    root: Float[np.ndarray, "k p"]
    inverse: Float[np.ndarray, "k p"]  # the transpose of the pseudo-inverse
    unseen: Float[np.ndarray, "cut p"]  # orthonormal directions that move none of the k bins
    log_det: Float[np.ndarray, ""]  # of root @ root.T

    @classmethod
    def of(cls, root: Float[np.ndarray, "k p"]) -> "Frame":
        bins = len(root)
        rotation, upper = np.linalg.qr(root.T, mode="complete")
        inverse = solve_triangular(upper[:bins], rotation[:, :bins].T)
        log_det = 2 * np.log(abs(np.diag(upper))).sum()
        return cls(root, inverse, rotation[:, bins:].T, np.asarray(log_det))

    def cut(self, keep: Int[np.ndarray, " kept"]) -> "Frame":
        return Frame.of(np.asarray(self.root)[keep])

    def whiten(
        self, factors: gcd.Factors, vectors: Float[Array, "r k"]
    ) -> tuple[Float[Array, "r p"], Float[Array, ""]]:
        """Rows whose inner products are u^T C^-1 v, and ln det C."""
        white = gcd.whiten(factors, matmul(vectors, self.inverse))
        log_det = self.log_det + factors.d.sum()
        if not len(self.unseen):
            return white, log_det
        # Integrating out the bins that were cut projects their directions away.
        basis, upper = linalg.qr(gcd.whiten(factors, jnp.asarray(self.unseen)).T)
        white = white - matmul(matmul(white, basis), basis.T)
        return white, log_det + 2 * jnp.log(abs(jnp.diag(upper))).sum()
