"""Finite fields, as tables. Orthogonal arrays are built from their arithmetic."""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Int


class Field(NamedTuple):
    """GF(q). Element i is the polynomial whose coefficients are the digits of i in base p."""

    add: Int[np.ndarray, "q q"]
    times: Int[np.ndarray, "q q"]

    def negative(self, a: int) -> int:
        return int(np.argmax(self.add[a] == 0))

    def reciprocal(self, a: int) -> int:
        return int(np.argmax(self.times[a] == 1))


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
def field(q: int) -> Field:
    """The field of q elements, for a prime power q."""
    ((p, degree),) = prime_powers(q).items()
    places = p ** np.arange(degree)
    digits = np.arange(q)[:, None] // places % p
    add = (digits[:, None] + digits) % p @ places
    tables = (_products(digits, tail, p) @ places for tail in product(range(p), repeat=degree))
    # A modulus is irreducible exactly when no two nonzero elements multiply to zero.
    return Field(add, next(times for times in tables if times[1:, 1:].all()))


def _products(digits: np.ndarray, tail: tuple[int, ...], p: int) -> np.ndarray:
    """The digits of every product, under the rule x^degree = `tail`."""
    times_x = np.vstack([np.eye(len(tail), dtype=int)[1:], tail])
    shifted = [digits @ np.linalg.matrix_power(times_x, k) % p for k in range(len(tail))]
    return np.einsum("ak,kbl->abl", digits, np.stack(shifted)) % p
