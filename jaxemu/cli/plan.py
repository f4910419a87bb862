"""`jaxemu plan`: the size of a campaign of mocks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import jaxemu
from jaxemu.cli.common import Seed, parse_axis

_NOTES = """\
KL is KL(true || predicted) of the whole matrix, in nats, as the median over the domain, and sigma
is the rms error on sqrt(diag). "one point" is the KL of a sample covariance with all the runs at
one parameter set. d1 and phi1 are the errors on the leading mode amplitudes at the worst design
point, fitted jointly and alone. They take the basis as known, so what a joint fit saves on them
it does not save on the whole matrix."""


def main(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A covariance model of what you expect to find.")
    ],
    points: Annotated[str, typer.Option(help="Numbers of design points.")] = "16,32,64",
    realizations: Annotated[str, typer.Option(help="Numbers at each point.")] = "4,16,64,256,1024",
    kl: Annotated[float | None, typer.Option(help="The KL to reach, in nats.")] = None,
    sigma_error: Annotated[
        float | None, typer.Option(help="The fractional error on sqrt(diag) to reach.")
    ] = None,
    mode_error: Annotated[
        float | None, typer.Option(help="The error on the leading mode amplitudes to reach.")
    ] = None,
    point_cost: Annotated[
        float, typer.Option(min=0, help="The cost of setting up a design point, in runs.")
    ] = 0.0,
    known_mean: Annotated[
        bool, typer.Option("--known-mean", help="The fit will be given the true mean.")
    ] = False,
    trials: Annotated[int, typer.Option(min=1, help="Simulated campaigns of each size.")] = 3,
    seed: Seed = 0,
) -> None:
    """Forecast how many mocks a parameter-dependent covariance needs."""

    stated = {"kl": kl, "sigma_error": sigma_error, "mode_error": mode_error}
    limits = {name: limit for name, limit in stated.items() if limit is not None}
    if not all(limit > 0 for limit in limits.values()):
        raise ValueError("--kl, --sigma-error and --mode-error must be positive.")
    sizes = _whole_numbers(points, "--points"), _whole_numbers(realizations, "--realizations")
    expected = jaxemu.load(model)
    forecast = jaxemu.covariance.plan(
        expected, *sizes, known_mean=known_mean, trials=trials, seed=seed
    )
    print(*_table(forecast), "", _NOTES, sep="\n")
    if limits:
        best = forecast.cheapest(**limits, point_cost=point_cost)
        print(
            f"\nCheapest: {best.points} design points with {best.realizations} realizations each, "
            f"{best.runs} runs in all."
        )


def _whole_numbers(text: str, option: str) -> list[int]:
    values = parse_axis(text, option, logarithmic=True).reshape(-1)
    if not (abs(values) < 1e15).all() or (":" not in text and (values % 1).any()):
        raise ValueError(f"{option} takes whole numbers, not {text!r}.")
    return [round(value) for value in values]


def _table(forecast: "jaxemu.covariance.Plan") -> Iterator[str]:
    columns = {"KL": forecast.kl, "one point": forecast.sample_kl, "sigma": forecast.sigma_error}
    for name, modes in (("d1", forecast.d_modes), ("phi1", forecast.phi_modes)):
        columns[f"{name} joint"] = modes.joint[..., 0, 1]
        columns[f"{name} alone"] = modes.independent[..., 0, 1]
    yield f"{'points':>6}{'each':>7}{'runs':>9}" + "".join(f"{name:>11}" for name in columns)
    for i, points in enumerate(forecast.points):
        for j, count in enumerate(forecast.realizations):
            errors = "".join(f"{column[i, j]:11.3g}" for column in columns.values())
            yield f"{points:6}{count:7}{points * count:9}{errors}"
