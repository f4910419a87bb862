"""Checks on covariance matrices, and the distances between them. NumPy, in float64."""

from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.linalg import solve_triangular

from jaxemu.core.checks import finite_array

# Both apply to the correlation matrix, so that no bin's units matter.
_ASYMMETRY = 1e-5  # the largest difference from the transpose
_REPAIRABLE = 1e-3  # the size of the most negative eigenvalue that can pass for numerical noise

_REPAIR_MARGIN = 1e3  # a repaired eigenvalue is at least this many times the rounding error

MAX_BINS = 1999  # p (p + 1) / 2 components are then within the engine's limit on outputs
MAX_ENTRIES = 390_000_000  # design points times bins squared


def require_size(points: int, bins: int) -> None:
    """Refuse a fit that is too large, before any work."""
    if bins > MAX_BINS or points * bins**2 > MAX_ENTRIES:
        raise ValueError(
            f"A covariance fit takes up to {MAX_BINS:,} bins, and {MAX_ENTRIES:,} design points "
            f"times bins squared; got {points:,} points and {bins:,} bins (the last axis)."
        )


def positive_definite(
    matrix: Float[np.ndarray, "p p"], label: str, repair: bool = False, advice: str = ""
) -> Float[np.ndarray, "p p"]:
    """`matrix`, symmetrised; ValueError if it is not a covariance.

    With `repair`, eigenvalues of the correlation matrix are raised to the size of the most
    negative one, which is the level of the noise in it. The variances stay.
    """
    variance = np.diag(matrix)
    if (variance <= 0).any():
        worst = variance.argmin()
        raise ValueError(f"{label} has variance {variance[worst]:g} in bin {worst}.")
    scale = np.outer(np.sqrt(variance), np.sqrt(variance))
    correlation = matrix / scale
    if (asymmetry := abs(correlation - correlation.T)).max() > _ASYMMETRY:
        i, j = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        raise ValueError(
            f"{label} is not symmetric: [{i}, {j}] is {matrix[i, j]:g}, "
            f"but [{j}, {i}] is {matrix[j, i]:g}."
        )
    correlation = (correlation + correlation.T) / 2
    values = np.linalg.eigvalsh(correlation)
    rounding = 10 * np.finfo(float).eps * values[-1]
    if values[0] > rounding:
        return (matrix + matrix.T) / 2
    if not repair or values[0] < -_REPAIRABLE:
        kind = "singular" if values[0] > -rounding else "not positive definite"
        advice = "That is too far below zero to repair." if values[0] < -_REPAIRABLE else advice
        raise ValueError(
            f"{label} is {kind}: the smallest eigenvalue of its correlation matrix is "
            f"{values[0]:.3g}. {advice}".strip()
        )
    values, vectors = np.linalg.eigh(correlation)
    root = vectors * np.sqrt(values.clip(max(-values[0], _REPAIR_MARGIN * rounding)))
    root /= np.linalg.norm(root, axis=1, keepdims=True)
    return root @ root.T * scale


def checked_matrices(matrices: Any, points: int, repair: bool = False) -> np.ndarray:
    """One positive definite matrix for each of `points` parameter sets."""
    stack = finite_array(matrices, "`matrices`")
    if stack.ndim != 3 or stack.shape[:2] != (points, stack.shape[2]) or not stack.size:
        raise ValueError(
            f"`matrices` must have shape ({points}, p, p); got {stack.shape}. Mock data vectors "
            "go in `realizations`."
        )
    require_size(points, stack.shape[2])
    advice = (
        "If that is numerical noise, fit with repair=True. If it is a sample covariance of few "
        "mocks, fit to the mocks themselves, as `realizations`."
    )
    return np.array(
        [positive_definite(m, f"Matrix {i}", repair, advice) for i, m in enumerate(stack)]
    )


def kl_divergence(true: Float[Any, "*batch p p"], model: Float[Any, "*batch p p"]) -> np.ndarray:
    """KL(true || model) between Gaussians of one mean with these covariances, in nats."""
    roots = (np.linalg.cholesky(np.asarray(matrix, float)) for matrix in (model, true))
    ratio = solve_triangular(*roots, lower=True)
    diagonal = np.diagonal(ratio, axis1=-2, axis2=-1)
    return 0.5 * ((ratio**2).sum((-2, -1)) - ratio.shape[-1]) - np.log(diagonal).sum(-1)


def principal_root(root: Float[np.ndarray, "p p"]) -> Float[np.ndarray, "p p"]:
    """Another square root of root @ root.T, whose columns follow the principal components.

    They are the components of the correlation matrix, largest first, so no bin's unit matters.
    """
    scale = np.linalg.norm(root, axis=1, keepdims=True)
    vectors, values, _ = np.linalg.svd(root / scale)
    return scale * vectors * values


def invert_root(root: Float[np.ndarray, "p p"]) -> Float[np.ndarray, "p p"]:
    """The inverse of a square root. Each bin's unit is divided out first, to keep precision."""
    scale = np.linalg.norm(root, axis=1)
    return np.linalg.inv(root / scale[:, None]) / scale
