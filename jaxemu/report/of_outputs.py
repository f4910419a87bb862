"""The sections of a report that go output by output: the worst ones, and the missing values."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxemu.analysis import Validation
from jaxemu.analysis.scores import flat, index_name
from jaxemu.core.model import Model
from jaxemu.report import error_figures
from jaxemu.report.layout import MOST_APART, Layout
from jaxemu.report.page import Picture, Section, Table
from jaxemu.report.verdict import counted, listed, percent

_RANKED = 12  # outputs in the table of the worst
_MOST_LISTED = 500  # and in the table that is folded away
_CURVE_CARDS = 4  # outputs on curves that get a table and a figure of their own
_NEARBY = 0.1  # the share of a curve around one of them, in which no other is chosen
_WORST_RUNS = 3


def output_label(model: Model | Validation, shape: Sequence[int], layout: Layout, i: int) -> str:
    """The name of a flat output, or else its index and its place on its curve."""
    if model.output_names is not None:
        return model.output_names[i]
    index = [int(own) for own in np.unravel_index(i, tuple(shape))]
    place = layout.place(i)
    return f"{index_name(index)} at {place}" if place else index_name(index, model.x)


def scored_label(found: Validation, layout: Layout, output: int) -> str:
    return output_label(found, found.error.shape[1:], layout, output)


def worst_outputs(found: Validation, layout: Layout, runs: Int[np.ndarray, " n"]) -> Section:
    """The outputs from the worst down, and a card for each of the first. `runs` number the runs."""
    ranking = found.by_output.ranking
    unit = "relative" if found.relative else "fractions of each output's spread"
    text = f"Errors on held-out runs ({found.method}), the worst output first. They are {unit}."
    if found.net_error is not None:
        text += " The order goes by the rms without the runs' declared noise."
    header = ["Output", *_scores(found, ranking[0])]
    rows = [
        [scored_label(found, layout, i), *_scores(found, i).values()]
        for i in ranking[:_MOST_LISTED]
    ]
    rest = f"The next {counted(len(rows) - _RANKED, 'output')}, of {len(ranking):,}"
    tables = [Table(header, rows[:_RANKED]), Table(header, rows[_RANKED:], folded=rest)]
    pictures = []
    if len(ranking) > 1:
        caption = "Coverage for each output. The dashed lines are the ideal 68% and 95%."
        pictures.append(Picture(error_figures.plot_output_coverage(found, layout), caption))
    inexact = ranking[found.by_output.rms[ranking] > 0]
    cards = [_card(found, layout, i, runs) for i in _carded(inexact, layout)]
    return Section("The worst outputs", tables, pictures, text, cards)


def _scores(found: Validation, output: int) -> dict[str, str]:
    """One output's scores, by their headings."""
    own = found.by_output[output]
    cells = {"Values": f"{own['count']:,}", "rms": percent(own["rms"])}
    if found.net_error is not None:
        cells["rms without noise"] = percent(own["net_rms"])
    return cells | {
        "worst": percent(own["worst"]),
        "within 1 sigma": percent(own["within_1_sigma"]),
        "within 2 sigma": percent(own["within_2_sigma"]),
    }


def _carded(ranking: np.ndarray, layout: Layout) -> list[int]:
    """The worst outputs. On curves, each is from another stretch, since neighbours look alike."""
    if layout.is_apart:
        return ranking[:MOST_APART].tolist()
    points = len(layout.x)
    rank_of_x = np.argsort(np.argsort(layout.x))
    chosen: list[int] = []
    while len(ranking) and len(chosen) < _CURVE_CARDS:
        chosen.append(int(ranking[0]))
        places = rank_of_x[ranking % points]
        ranking = ranking[abs(places - places[0]) > _NEARBY * points]
    return chosen


def _card(found: Validation, layout: Layout, output: int, runs: np.ndarray) -> Section:
    """One output's scores, its worst runs and its figure."""
    arrays = found.truth, found.predicted, found.error, found.misses
    truth, predicted, error, misses = (flat(values)[:, output] for values in arrays)
    is_noisy = found.by_output.net_rms[output] != found.by_output.rms[output]
    # Among noisy runs, the largest error may only be that of the noisiest.
    sizes = np.where(np.isnan(error), -1, np.nan_to_num(abs(misses if is_noisy else error)))
    worst = np.argsort(-sizes)[: min(_WORST_RUNS, found.by_output.count[output])]
    rows = [
        [
            runs[i],
            f"{truth[i]:.5g}",
            f"{predicted[i]:.5g}",
            percent(error[i]),
            "-" if np.isnan(misses[i]) else f"{abs(misses[i]):.1f}",
        ]
        for i in worst
    ]
    scores = _scores(found, output)
    if not is_noisy:
        scores.pop("rms without noise", None)
    heading = "error" if found.relative else "error / spread"
    tables = [
        Table(list(scores), [list(scores.values())]),
        Table(["Worst runs", "true", "predicted", heading, "error bars"], rows),
    ]
    caption = "Predicted against true, and coverage. Orange runs lie beyond two error bars."
    picture = Picture(error_figures.plot_predicted(found, output), caption)
    return Section(scored_label(found, layout, output), tables, [picture])


def missing_values(
    model: Model, y: Float[np.ndarray, "n *shape"], layout: Layout, runs: Int[np.ndarray, " n"]
) -> list[Section]:
    """A section on the gaps in the training outputs `y`, if there are any."""
    missing = np.isnan(flat(y))
    dropped = model.info.get("empty_runs") or ()
    left_out = f"Rows left out of the fit, since they have no values: {listed(dropped)}."
    if not missing.any():
        return [Section("Missing values", text=left_out)] if dropped else []

    def label(output: int) -> str:
        return output_label(model, y.shape[1:], layout, output)

    by_output = missing.sum(0)
    by_run = missing.sum(1)
    text = (
        f"{missing.sum():,} of the {missing.size:,} training values are missing "
        f"({percent(missing.mean())}), in {np.count_nonzero(by_run):,} of the {len(y):,} runs and "
        f"{np.count_nonzero(by_output):,} of the {counted(len(by_output), 'output')}. No score "
        "includes them, so the error where they are missing is known only from the error bars."
    )
    if empty := model.info.get("empty_outputs"):
        text += f" With too few values to fit, and so predicted as NaN: {listed(empty, label)}."
    if dropped:
        text += f" {left_out}"
    outputs = [
        [label(i), f"{by_output[i]:,}", f"{len(y) - by_output[i]:,}"] for i in _most(by_output)
    ]
    rows = [[runs[i], f"{by_run[i]:,}", f"{len(by_output) - by_run[i]:,}"] for i in _most(by_run)]
    tables = [
        Table(["Outputs with the most gaps", "Missing", "Present"], outputs),
        Table(["Runs with the most gaps", "Missing", "Present"], rows),
    ]
    caption = "Where values are missing (orange), and how many of the runs lack each output."
    picture = Picture(error_figures.plot_missing(missing, layout, runs), caption)
    return [Section("Missing values", tables, [picture], text)]


def _most(counts: np.ndarray) -> np.ndarray:
    return np.argsort(-counts, kind="stable")[: min(_RANKED // 2, np.count_nonzero(counts))]
