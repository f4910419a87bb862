"""Draw the two pictures of docs/models.md: python scripts/draw_models.py"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import ConvexHull

import jaxemu

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"camb": "#009E73", "goku": "#0072B2", "mira-titan": "#D55E00"}
PLANCK = {"Omega_m": 0.31, "Omega_b": 0.049, "h": 0.68, "n_s": 0.965, "sigma_8": 0.81, "m_nu": 0.06}
LABELS = {
    "Omega_m": r"$\Omega_m$",
    "sigma_8": r"$\sigma_8$",
    "w_0": "$w_0$",
    "w_a": "$w_a$",
    "h": "$h$",
    "m_nu": r"$\Sigma m_\nu$ (eV)",
}
PLANES = (("Omega_m", "sigma_8"), ("w_0", "w_a"), ("h", "m_nu"))


def domains(models):
    figure = Figure((10, 3.2), layout="constrained")
    axes = figure.subplots(1, len(PLANES))
    for name, pk in models.items():
        unit = np.random.default_rng(0).uniform(-1, 2, (4096, len(pk.space.names))).clip(0, 1)
        values = pk.parameters.values(pk.space.from_unit(unit))
        for axis, plane in zip(axes, PLANES, strict=True):
            points = np.column_stack([values[own] for own in plane])
            outline = points[ConvexHull(points).vertices].T
            axis.fill(*outline, fc=(COLOURS[name], 0.15), ec=COLOURS[name], label=name)
            axis.set(xlabel=LABELS[plane[0]], ylabel=LABELS[plane[1]])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def errors(models):
    figure = Figure((10, 3.4), layout="constrained")
    k = np.geomspace(0.005, 7, 150)
    for axis, z in zip(figure.subplots(1, 2, sharey=True), (0.0, 2.0), strict=True):
        for name, pk in models.items():
            kinds = (pk, "-", "emulator"), (pk.with_simulator_error(), "--", "with simulator")
            for model, style, kind in kinds:
                p = model.predict(PLANCK, k, z, "h/Mpc")
                label = f"{name}, {kind}"
                axis.loglog(k, 100 * p.std / p.mean, style, color=COLOURS[name], label=label)
        axis.set(xlabel="k (h/Mpc)", title=f"z = {z:g}")
    figure.axes[0].set(ylabel="Error bar of P (%)")
    figure.legend(*axis.get_legend_handles_labels(), loc="outside right center")
    return figure


if __name__ == "__main__":
    shipped = {name: jaxemu.load(name).gravity_only() for name in COLOURS}
    for draw in (domains, errors):
        draw(shipped).savefig(DOCS / f"{draw.__name__}.png", dpi=90)
