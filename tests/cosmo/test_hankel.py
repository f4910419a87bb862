import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

from jaxemu.cosmo.probes import hankel


@given(first=st.floats(0.1, 10), ratio=st.floats(1.05, 3), width=st.floats(0.5, 5))
def test_gaussian_spectra_have_their_closed_forms(first, ratio, width):
    edges = hankel.checked_edges(first * ratio ** np.arange(4))
    theta = hankel.radians(edges)
    s = width * theta[0]
    ell, weight, kernel = hankel.annulus_kernels(edges, minus=True)
    spectrum = (ell * s) ** 4 * np.exp(-((ell * s) ** 2) / 2)
    xi = 2 * np.pi * s**2 * (kernel @ (weight * spectrum)).reshape(2, 3)

    def average(profile, low, high):
        return (
            2
            * quad(lambda x: x * profile(x) * np.exp(-(x**2) / 2), low, high)[0]
            / (high**2 - low**2)
        )

    for ours, profile in zip(xi, [lambda x: x**4 - 8 * x**2 + 8, lambda x: x**4], strict=True):
        expected = [
            average(profile, *ends) for ends in zip(theta[:-1] / s, theta[1:] / s, strict=True)
        ]
        np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (5.0, "vector"),
        ([0, 1], r"= 0 arcmin is outside the range \[0.01, 1800\]"),
        ([1, np.nan], "= nan arcmin is outside"),
        ([2, 1], "increase"),
    ],
)
def test_bad_edges_are_refused(edges, message):
    with pytest.raises(ValueError, match=message):
        hankel.checked_edges(edges)
