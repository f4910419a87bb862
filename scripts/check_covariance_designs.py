"""The ratio by which a covariance's report tells designs that fill the domain from the rest.

`_MOST_UNSEEN` in jaxemu/report/of_covariance.py lies above the ratios of random designs and grids.
The other columns show why the report needs a test of its own. The fit accepts many designs that
do not fill the domain, and their `crowding` can be as low as that of a random design.
"""

from collections import defaultdict

import numpy as np

import jaxemu
from jaxemu.fitting.calibration import crowding
from jaxemu.fitting.determination import why_undetermined
from jaxemu.report.of_covariance import _unseen_ratio

SEEDS = 20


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
    yield "in the middle", 0.25 + 0.5 * rng.random((n, d))


for d in (2, 3, 5, 10):
    space = jaxemu.Space({f"p{i}": (0, 1) for i in range(d)})
    results = defaultdict(list)
    for seed in range(SEEDS):
        for name, theta in designs(d, np.random.default_rng(seed)):
            refused = why_undetermined(space, theta) is not None
            results[name].append((_unseen_ratio(space, theta), crowding(theta), refused))
    for name, rows in results.items():
        ratio, crowded, refused = np.transpose(rows)
        print(
            f"{d} parameters, {name}: ratio {ratio.min():.3g} to {ratio.max():.3g}, "
            f"crowding {crowded.min():.2f} to {crowded.max():.2f}, {refused.mean():.0%} refused"
        )
