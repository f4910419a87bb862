"""Which outputs form a curve, and so may share axes."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemu.analysis import gaps
from jaxemu.analysis.scores import flat, index_name
from jaxemu.core.model import Model
from jaxemu.emulator.coordinate import is_logarithmic_axis

INDEX = "output index"
MOST_APART = 12  # outputs that get axes of their own
MOST_POINTS = 600  # of one curve, that are drawn
_SLICES = 3  # that are drawn
_MOST_CURVES = 6
_FEW_OUTPUTS = 12  # curves with fewer points get markers
_SAMPLE = 256  # points from which the outputs' sizes are judged, if there are no runs
_NEVER_THINNED = 20  # of the most wanted outputs
# Without a coordinate, sizes are the only sign of different units.
_APART = 2.0  # decades between the smallest and the largest of a few outputs
_JUMP = 1.0  # decades, of a step between neighbours and of its difference from the next steps
_SHORTEST = 4  # curves that are shorter on average are only a list of numbers


class Curve(NamedTuple):
    """The outputs that one panel shows. There may be only one."""

    title: str
    x: Float[np.ndarray, " points"]
    outputs: Int[np.ndarray, " points"]  # their flat indices

    @property
    def style(self) -> dict[str, Any]:
        """Keywords for `plot`: a few outputs need markers, and one cannot be a line."""
        return {"marker": "o", "markersize": 3} if len(self.x) < _FEW_OUTPUTS else {}

    def of(self, values: Any) -> Float[np.ndarray, "rows points"]:
        """Its part of each row of `values`."""
        return flat(np.asarray(values))[:, self.outputs]


class Layout(NamedTuple):
    """How to draw outputs.

    Their last axis runs along `x`. The other axes, flattened, number the `slices`, which are the
    curves' titles. Outputs with `names` form no curve, and each is drawn on axes of its own.
    """

    x: Float[np.ndarray, " m"]
    x_label: str = INDEX
    slices: tuple[str, ...] = ("",)
    y_label: str = "output"
    log_x: bool = False
    y_factor: Any = 1.0  # multiplies the outputs in `plot_runs`
    names: tuple[str, ...] | None = None  # one for each flat output
    breaks: tuple[int, ...] = ()  # the places on the last axis at which another quantity starts
    wanted: Int[np.ndarray, " outputs"] | None = None  # if not all: the most interesting first

    @classmethod
    def by_index(cls, shape: tuple[int, ...]) -> "Layout":
        """Outputs of this shape against their last index."""
        places = np.ndindex(shape[:-1])
        slices = tuple(f"output[{', '.join(map(str, p))}, :]" if p else "" for p in places)
        return cls(np.arange(math.prod(shape[-1:])), slices=slices)

    @classmethod
    def of(cls, model: Model) -> "Layout":
        """The layout that suits a model; see `of_outputs`."""
        engine = model.engine
        if engine is None or engine.runs is None:
            values = np.asarray(model(model.space.sample(_SAMPLE, seed=0)), float)
        elif engine.empty is None:
            values = engine.y
        else:
            values = np.where(np.reshape(engine.empty, model.shape), np.nan, engine.y)
        return cls.of_outputs(values, model.x, model.output_names)

    @classmethod
    def of_outputs(
        cls,
        values: Float[np.ndarray, "n *shape"],
        x: np.ndarray | None = None,
        names: tuple[str, ...] | None = None,
    ) -> "Layout":
        """Curves against `x` if there is one, or else axes for each of the `names`.

        With neither, the outputs are curves against their index. A curve ends where the size of
        the `values` jumps. Outputs with no value at all are not drawn.
        """
        shape = values.shape[1:]
        layout = cls.by_index(shape)
        size = gaps.largest(abs(values)).reshape(-1, len(layout.x))
        layout = layout._replace(wanted=np.flatnonzero(~np.isnan(size)))
        if x is not None and len(x) > 1:
            return layout._replace(x=x, x_label="x", log_x=is_logarithmic_axis(x))
        if names is None and (breaks := _breaks(size)) is not None:
            return layout._replace(breaks=breaks)
        return layout._replace(names=names or tuple(map(index_name, np.ndindex(shape))))

    @property
    def size(self) -> int:
        return len(self.x) * len(self.slices)

    @property
    def is_apart(self) -> bool:
        """Whether each output stands alone."""
        return self.names is not None or len(self.x) == 1

    @property
    def curves(self) -> list[Curve]:
        """What gets a panel: of many slices, the first, the last and the most wanted or middle."""
        wanted = np.arange(self.size) if self.wanted is None else self.wanted
        if self.is_apart:
            titles = self.names or self.slices
            return [Curve(titles[i], self.x[:1], i[None]) for i in np.sort(wanted[:MOST_APART])]
        points = len(self.x)
        slices = _evenly(np.unique(wanted // points), _SLICES)
        if wanted[0] // points not in slices:
            slices[1] = wanted[0] // points
        if len(self.breaks) > 1:
            slices = wanted[:1] // points
        # A caller's own x may repeat values, and is then drawn in the order given.
        order = np.argsort(self.x) if len(np.unique(self.x)) == points else np.arange(points)
        curves = []
        for start, stop in pairwise((0, *self.breaks, points)):
            along = order[start:stop]
            kept = np.r_[_evenly(along, MOST_POINTS), wanted[:_NEVER_THINNED] % points]
            along = along[np.isin(along, kept)]
            part = f"{start}:{stop}" if stop > start + 1 else str(start)
            for i in slices:
                title = self.slices[i]
                if self.breaks:
                    title = f"{title.removesuffix(':]') or 'output['}{part}]"
                curves.append(Curve(title, self.x[along], i * points + along))
        return [curves[i] for i in _evenly(np.arange(len(curves)), _MOST_CURVES)]

    def place(self, output: int) -> str:
        """Where on its curve a flat output lies, in words, if the layout has labels."""
        if self.names is not None or self.x_label in (INDEX, "x"):
            return ""
        own_slice, point = divmod(output, len(self.x))
        along = f"{self.x_label} = {self.x[point]:.4g}"
        return f"{self.slices[own_slice]}, {along}" if self.slices[own_slice] else along


def _evenly(values: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the `values`, with the first and the last."""
    return values[np.unique(np.linspace(0, len(values) - 1, most).round().astype(int))]


def _breaks(size: Float[np.ndarray, "slices points"]) -> tuple[int, ...] | None:
    """Where outputs of this `size` start a new curve, or None if they form no curves at all."""
    decades = gaps.quantiles(np.log10(np.where(size > 0, size, np.nan)), [0.5])[0]
    if len(decades) <= MOST_APART and gaps.largest(decades) + gaps.largest(-decades) > _APART:
        return None
    # A steep curve has large steps too, but each is like the one beside it.
    (known,) = np.nonzero(~np.isnan(decades))
    steps = np.diff(decades[known])
    bends = abs(np.diff(np.r_[0, steps, 0]))
    jumps = np.minimum(abs(steps), np.minimum(bends[:-1], bends[1:])) > _JUMP
    if jumps.any() and len(decades) < _SHORTEST * (jumps.sum() + 1):
        return None
    return tuple(known[1:][jumps].tolist())
