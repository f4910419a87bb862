"""Orthogonal arrays of strength 2 and 3 (Heitmann et al. 2009, Sec. 2.1.1).

An array OA(n, d, s, t) has n runs and d columns of s levels. Any t of its columns hold every
combination of levels equally often, and t is its strength.

The constructions are the classical ones: linear arrays over a finite field (Rao and Hamming,
Bush), Addelman and Kempthorne's arrays of 2 s^2 runs, and Paley's Hadamard matrices. Products
give other numbers of levels, and shuffled copies give multiples of a size.
"""

from functools import cache, reduce
from itertools import count, product
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemu.design.hypercubes import Levels


class GaloisField(NamedTuple):
    """The finite field GF(q), as tables of its sums and products.

    For q = p^degree, element i is the polynomial whose coefficients are the digits of i in base p.
    """

    add: Int[np.ndarray, "q q"]
    times: Int[np.ndarray, "q q"]

    def negative(self, a: int) -> int:
        return int(np.argmax(self.add[a] == 0))

    def reciprocal(self, a: int) -> int:
        return int(np.argmax(self.times[a] == 1))


def orthogonal_array(n: int, d: int, strength: int, rng: np.random.Generator) -> Levels:
    """A random OA(n, d, s, strength), with as many levels s as the constructions allow."""
    if strength not in (2, 3):
        raise ValueError(f"strength must be 2 or 3, not {strength!r}.")
    if d < strength:
        raise ValueError(f"An array of strength {strength} needs at least {strength} parameters.")
    base = _base(n, d, strength)
    if base is None:
        raise ValueError(
            f"No orthogonal array of strength {strength} for {d} parameters can be built with "
            f"{n} runs. The nearest possible sizes are {_nearest_sizes(n, d, strength)}."
        )
    return np.concatenate([_shuffled(base, d, rng) for _ in range(n // len(base))])


def _nearest_sizes(n: int, d: int, strength: int) -> str:
    """The next smaller size that can be built, if there is one, and the next larger."""
    nearest = []
    for sizes in (range(n, 3, -1), count(n)):
        for size in sizes:
            if (base := _base(size, d, strength)) is not None:
                nearest.append(f"{size} ({base.max() + 1} levels)")
                break
    return " and ".join(nearest)


def _shuffled(array: Levels, d: int, rng: np.random.Generator) -> Levels:
    """Choose d columns and rename the levels of each; both keep the strength."""
    columns = rng.permutation(array.T)[:d]
    return np.stack([rng.permutation(array.max() + 1)[column] for column in columns], axis=1)


def _base(n: int, d: int, strength: int) -> Levels | None:
    """The array with the most levels that has d or more columns, and a size that divides n."""
    for s in range(round(n ** (1 / strength)), 1, -1):
        for size in range(n, 0, -(s**strength)):
            if n % size == 0 and size % s**strength == 0:
                array = _construct(size, s, strength)
                if array is not None and array.shape[1] >= d:
                    return array
    return None


@cache
def _construct(n: int, s: int, strength: int) -> Levels | None:
    """An array of n runs and s levels, or None if no construction gives one."""
    factors = [prime**exponent for prime, exponent in prime_powers(s).items()]
    if len(factors) > 1:
        parts = (_linear(q, strength, strength) for q in factors)
        return reduce(_product, parts) if n == s**strength else None
    dimension = round(np.log(n) / np.log(s))
    if n == s**dimension:
        return _linear(s, dimension, strength)
    if s == 2:
        return _hadamard(n, strength)
    return _addelman_kempthorne(s) if (n, strength, s % 2) == (2 * s * s, 2, 1) else None


def _linear(s: int, dimension: int, strength: int) -> Levels:
    """Rows are all vectors of GF(s)^dimension; columns are their products with fixed vectors."""
    gf = field(s)
    rows = np.array(list(product(range(s), repeat=dimension)))
    directions = rows[rows[np.arange(len(rows)), (rows != 0).argmax(axis=1)] == 1]
    if strength == 3:
        directions = _no_three_dependent(gf, directions)
    terms = (gf.times[rows[:, None, k], directions[:, k]] for k in range(dimension))
    return reduce(lambda total, term: gf.add[total, term], terms)


def _no_three_dependent(gf: GaloisField, directions: np.ndarray) -> np.ndarray:
    """Directions of which no three are linearly dependent, as strength 3 needs.

    The choice is greedy. It starts from a conic, which is the best choice in three dimensions.
    """
    s = len(gf.add)
    dimension = directions.shape[1]
    conic = np.array([[0, 0, 1], *([1, x, gf.times[x, x]] for x in range(s))])
    places = s ** np.arange(dimension)
    spanned = np.zeros(s**dimension, dtype=bool)
    chosen = np.zeros((0, dimension), dtype=int)
    for vector in np.concatenate([np.pad(conic, [(0, 0), (dimension - 3, 0)]), directions]):
        if not spanned[vector @ places]:
            chosen = np.vstack([chosen, vector])
            planes = gf.add[gf.times[:, None, None, vector], gf.times[:, chosen]]
            spanned[planes @ places] = True
    return chosen


def _addelman_kempthorne(s: int) -> Levels:
    """OA(2 s^2, 2 s + 1, s, 2) for an odd prime power s."""
    gf = field(s)
    add, times = gf
    x, y = np.divmod(np.arange(s * s)[:, None], s)
    m = np.arange(s)
    non_square = int(np.setdiff1d(m, times[m, m])[0])
    quarter = gf.reciprocal(add[add[1, 1], add[1, 1]])

    def half(k: int) -> Levels:
        shift = times[times[add[k, gf.negative(1)], quarter], times[m, m]]
        lines = add[add[y, times[m, x]], times[shift, gf.reciprocal(k)]]
        parabolas = add[add[y, times[k, times[x, add[x, m]]]], shift]
        return np.hstack([x, lines, parabolas])

    return np.vstack([half(1), half(non_square)])


def _hadamard(n: int, strength: int) -> Levels | None:
    """Two levels, from the squares of GF(n - 1); folding such an array over gives strength 3."""
    if strength == 3:
        half = _construct(n // 2, 2, 2)
        top = None if half is None else np.pad(half, [(0, 0), (1, 0)])
        return None if top is None else np.vstack([top, 1 - top])
    if len(prime_powers(n - 1)) > 1:
        return None
    add, times = field(n - 1)
    return np.vstack([np.isin(add, times.diagonal()), np.zeros(n - 1)]).astype(int)


def _product(first: Levels, second: Levels) -> Levels:
    """Every run of one array with every run of the other. Their numbers of levels multiply."""
    d = min(first.shape[1], second.shape[1])
    return (first[:, None, :d] * (second.max() + 1) + second[:, :d]).reshape(-1, d)


def prime_powers(number: int) -> dict[int, int]:
    """The exponent of each prime in `number`."""
    exponents: dict[int, int] = {}
    prime = 2
    while number > 1:
        while number % prime == 0:
            exponents[prime] = exponents.get(prime, 0) + 1
            number //= prime
        prime += 1
    return exponents


@cache
def field(q: int) -> GaloisField:
    """The field of q elements, for a prime power q."""
    ((p, degree),) = prime_powers(q).items()
    places = p ** np.arange(degree)
    digits = np.arange(q)[:, None] // places % p
    add = (digits[:, None] + digits) % p @ places
    tables = (_products(digits, tail, p) @ places for tail in product(range(p), repeat=degree))
    # A modulus is irreducible exactly when no two nonzero elements multiply to zero.
    return GaloisField(add, next(times for times in tables if times[1:, 1:].all()))


def _products(digits: np.ndarray, tail: tuple[int, ...], p: int) -> np.ndarray:
    """The digits of every product, under the rule x^degree = `tail`."""
    times_x = np.vstack([np.eye(len(tail), dtype=int)[1:], tail])
    shifted = [digits @ np.linalg.matrix_power(times_x, k) % p for k in range(len(tail))]
    return np.einsum("ak,kbl->abl", digits, np.stack(shifted)) % p
