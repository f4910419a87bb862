"""The ratio by which a covariance's report tells designs that fill the domain from the rest.

`_MOST_UNSEEN` in jaxemu/report/of_covariance.py lies between the first kind and the second.
"""

import numpy as np

import jaxemu
from jaxemu.report.of_covariance import _unseen_ratio


def designs(d, rng):
    n = 8 * d
    steps = np.linspace(-0.5, 0.5, 8)[:, None, None] * np.eye(d)
    yield "random, few", rng.random((2 * d + 2, d))
    yield "random", rng.random((n, d))
    yield "random, many", rng.random((20 * n, d))
    if d <= 3:
        yield "grid", np.indices([4] * d).reshape(d, -1).T / 3
    yield "one at a time", 0.5 + steps.reshape(-1, d)
    yield "nearly collinear", 0.95 * rng.random((n, 1)) + 0.05 * rng.random((n, d))
    yield "in a corner", 0.3 * rng.random((n, d))


for d in (2, 3, 5, 10):
    space = jaxemu.Space({f"p{i}": (0, 1) for i in range(d)})
    ratios = {}
    for seed in range(50):
        for name, theta in designs(d, np.random.default_rng(seed)):
            ratios.setdefault(name, []).append(_unseen_ratio(space, theta))
    for name, values in ratios.items():
        print(f"{d} parameters, {name}: {min(values):.3g} to {max(values):.3g}")
