"""Predictions of held-out runs, scored against the runs: as a whole, and output by output."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.special import chdtri

from jaxemu.analysis import gaps

_TWO_SIGMA = 0.9545  # the share of a normal distribution within two standard deviations
_CONSTANT = 1e-12  # an output is constant if its spread is under this share of its size
_CLEAR_OF_ZERO = 0.1  # errors are relative if every output stays above this share of its largest
_BY_CHANCE = 1e-3  # how often noise alone may be taken for an error of the model
_PRINTED = 20  # outputs in a printed table
_WIDEST = 32  # characters of its first column; a longer name pushes only its own row aside


@dataclasses.dataclass(frozen=True, repr=False)
class OutputScores:
    """A `Validation`'s scores for each flat output. Printed, it lists the worst outputs first.

    An output of which no value was scored has a `count` of 0, and NaN for each score. A constant
    output has no coverage.
    """

    names: tuple[str, ...]
    count: Int[np.ndarray, " m"]  # the values that were scored
    rms: Float[np.ndarray, " m"]
    net_rms: Float[np.ndarray, " m"]  # without the runs' declared noise
    worst: Float[np.ndarray, " m"]
    within_1_sigma: Float[np.ndarray, " m"]
    within_2_sigma: Float[np.ndarray, " m"]

    @property
    def ranking(self) -> Int[np.ndarray, " scored"]:
        """The outputs that were scored, from the largest `net_rms` to the smallest."""
        return np.argsort(-self.net_rms, kind="stable")[: np.count_nonzero(self.count)]

    def __getitem__(self, output: str | int) -> dict[str, float]:
        """The scores of one output, by its name or its flat index."""
        if isinstance(output, str):
            if output not in self.names:
                raise KeyError(f"No output is named {output!r}; the first is {self.names[0]!r}.")
            output = self.names.index(output)
        scores = dataclasses.fields(self)[1:]
        return {score.name: getattr(self, score.name)[output].item() for score in scores}

    def __repr__(self) -> str:
        listed = np.r_[self.ranking, np.flatnonzero(self.count == 0)][:_PRINTED]
        width = min(max(len(self.names[i]) for i in listed), _WIDEST)
        lines = [" " * width + "".join(f"{heading:>16}" for heading in self[0])]
        for i in listed:
            count, *shares = self[i].values()
            cells = [count, *("-" if np.isnan(own) else f"{100 * own:.3g}%" for own in shares)]
            lines.append(self.names[i].ljust(width) + "".join(f"{cell:>16}" for cell in cells))
        if len(self.names) > _PRINTED:
            lines.append(f"and {len(self.names) - _PRINTED:,} more")
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Validation:
    """Predictions of held-out runs, compared with the runs themselves.

    If `relative`, `error` is prediction / truth - 1. That is not used for outputs that come near
    zero. Their `error` is the difference, divided by the output's standard deviation over the
    training runs.

    `error` is NaN where the run has no value or the model predicts none. Every score passes over
    those, and `count` says how many values are left.
    """

    method: str
    theta: Float[np.ndarray, "n d"]
    error: Float[np.ndarray, "n *shape"]
    misses: Float[np.ndarray, "n *shape"]  # the error in error bars; NaN for a constant output
    relative: bool
    unexplained: float  # `net_rms` as a fraction of how much the training runs differ
    bars: float = float("nan")  # the rms of the model's own error bars here, in the unit of `error`
    dropped: int = 0  # training runs that were offered as tests, and left out
    _: dataclasses.KW_ONLY
    truth: Float[np.ndarray, "n *shape"] | None = None
    predicted: Float[np.ndarray, "n *shape"] | None = None
    # The size of `error` without the runs' noise. It is None if they declare no noise.
    net_error: Float[np.ndarray, "n *shape"] | None = None
    rows: Int[np.ndarray, " n"] | None = None  # each run's row in the arrays that the user gave
    x: Float[np.ndarray, " points"] | None = None  # as the model has them
    output_names: tuple[str, ...] | None = None

    @property
    def count(self) -> int:
        """How many values were scored."""
        return int(gaps.count(self.error, None))

    @property
    def missing(self) -> int:
        """How many values the runs lack."""
        return int(np.isnan(self.error if self.truth is None else self.truth).sum())

    @property
    def unpredicted(self) -> int:
        """How many values the runs have, of outputs that the model leaves empty."""
        return self.error.size - self.count - self.missing

    @property
    def own_error(self) -> Float[np.ndarray, "n *shape"]:
        """The size of each error, without the runs' noise if they declare any."""
        return abs(self.error) if self.net_error is None else self.net_error

    @property
    def rms(self) -> float:
        return float(gaps.rms(self.error, None))

    @property
    def net_rms(self) -> float:
        """The model's own share of `rms`, without the runs' declared noise."""
        return float(gaps.rms(self.own_error, None))

    @property
    def worst(self) -> float:
        return float(gaps.largest(abs(self.error), None))

    def quantiles(self, levels: Sequence[float] = (0.5, 0.9, 0.99)) -> Float[np.ndarray, " levels"]:
        """Quantiles of the error's size, over all runs and outputs."""
        return np.nanquantile(abs(self.error), levels)

    def coverage(self, sigmas: float = 1.0) -> float:
        """The share of outputs within `sigmas` error bars: ideally 68% for 1 and 95% for 2."""
        return float(np.mean(self._miss_sizes <= sigmas))

    @property
    def bar_factor(self) -> float:
        """What the error bars must be multiplied by for two of them to cover 95%."""
        return float(np.quantile(self._miss_sizes, _TWO_SIGMA) / 2)

    @cached_property
    def by_output(self) -> OutputScores:
        """The scores of each output."""
        error = flat(self.error)
        misses = abs(flat(self.misses))
        rms = gaps.rms(error)
        net_rms = gaps.rms(flat(self.own_error))
        with np.errstate(invalid="ignore"):
            within = [(misses <= sigmas).sum(0) / gaps.count(misses) for sigmas in (1, 2)]
        shape = self.error.shape[1:]
        names = self.output_names or tuple(index_name(i, self.x) for i in np.ndindex(shape))
        worst = gaps.largest(abs(error))
        return OutputScores(names, gaps.count(error), rms, net_rms, worst, *within)

    def summary(self) -> dict[str, float]:
        median, most, nearly_all = self.quantiles().tolist()
        net = {} if self.net_error is None else {"rms without noise": self.net_rms}
        return {
            "rms": self.rms,
            **net,
            "median": median,
            "90%": most,
            "99%": nearly_all,
            "worst": self.worst,
            "within 1 sigma": self.coverage(1),
            "within 2 sigma": self.coverage(2),
        }

    def __repr__(self) -> str:
        scores = ", ".join(f"{name} {100 * value:.3g}%" for name, value in self.summary().items())
        return f"Validation({self.method}, {self.extent}: {scores})"

    @property
    def extent(self) -> str:
        """What was scored, in words."""
        runs = f"{len(self.theta):,} run{'s' * (len(self.theta) > 1)}"
        if self.count == self.error.size:
            return runs
        return f"{self.count:,} of the {self.error.size:,} values in {runs}"

    @property
    def _miss_sizes(self) -> np.ndarray:
        sizes = abs(self.misses[~np.isnan(self.misses)])
        return sizes if sizes.size else np.zeros(1)


def index_name(index: Sequence[int], x: np.ndarray | None = None) -> str:
    """What an output without a name is called, such as "output[2, 13] at x = 0.5"."""
    if not len(index):
        return "output"
    where = "" if x is None else f" at x = {x[index[-1]]:.4g}"
    return f"output[{', '.join(map(str, index))}]{where}"


def flat(values: Any) -> Float[np.ndarray, "n m"]:
    """One flat row for each run."""
    return np.reshape(values, (len(values), -1))


def compare(
    method: str,
    theta: np.ndarray,
    truth: np.ndarray,
    mean: np.ndarray,
    bars: np.ndarray,
    known: np.ndarray,
    log: bool,
    noise: np.ndarray | None = None,
) -> Validation:
    """Score the predictions `mean`, with error bars `bars`, against `truth`.

    The spread of the `known` runs sets the scale of errors that are not relative. `log` says that
    the model's errors are normal in the logarithm. `noise` is the standard deviation of `truth`.
    """
    scored = ~np.isnan(mean - truth)
    if not scored.any():
        raise ValueError(
            "There is nothing to score: the runs have no value of any output that the model "
            "predicts."
        )
    in_use = scored.any(0)
    spread = gaps.spread(known)
    largest = gaps.largest(abs(known))
    centre = gaps.mean(known)
    constant = (spread <= _CONSTANT * largest) & (gaps.count(known) > 1)
    near_zero = (np.sign(centre) * known <= _CLEAR_OF_ZERO * largest).any(0) | (truth == 0).any(0)
    relative = log or not (near_zero & in_use).any()
    varies = in_use & ~constant & (spread > 0)
    # A constant output has no spread, so its errors are measured against its size, or 1.
    size = np.where(scored, truth if relative else np.where(varies, spread, np.fmax(largest, 1)), 1)
    error = (mean - truth) / size

    std = bars if noise is None else np.hypot(bars, noise)
    difference = mean * np.log(mean / truth) if log else mean - truth
    misses = np.divide(difference, std, out=np.full_like(mean, np.nan), where=~constant & (std > 0))
    bars = np.where(scored, bars / size, np.nan)
    net_error = None
    if noise is not None and (noise > 0).any():
        net_error = _without_noise(error, misses, bars, noise / size)

    unexplained = 0.0
    if varies.any():
        each = np.divide(spread, abs(centre), out=np.ones_like(spread), where=varies & relative)
        variation = np.average((each * varies) ** 2, weights=scored.sum(0))
        net_rms = gaps.rms(error if net_error is None else net_error, None)
        unexplained = float(net_rms / np.sqrt(variation))
    rms_bar = float(gaps.rms(bars, None))
    found = Validation(method, theta, error, misses, relative, unexplained, rms_bar)
    return dataclasses.replace(found, truth=truth, predicted=mean, net_error=net_error)


def _without_noise(
    error: np.ndarray, misses: np.ndarray, bars: np.ndarray, noise: np.ndarray
) -> Float[np.ndarray, "n *shape"]:
    """The rms of the model's share of each `error`, given that the rest of it is `noise`.

    Subtracting the noise in quadrature would leave a scatter far larger than a good model's error.
    So each error is split between the model and the noise by their variances, as in a Wiener
    filter. The model's variance is that of its error bars, unless the errors contradict them.
    """
    squares = misses**2
    count = gaps.count(squares)
    chi2 = gaps.mean(squares)
    too_large = count * chi2 > chdtri(count, _BY_CHANCE / count.size)
    # An excess that is too small to see in one noisy output may still show in all of them.
    in_doubt = ~too_large & (count > 0) & (abs(noise) > abs(bars)).any(0)
    excess = np.where(too_large, chi2 - 1, 0.0)
    pooled_count = np.sum(count, where=in_doubt)
    pooled_chi2 = np.sum(count * chi2, where=in_doubt)
    if pooled_chi2 > chdtri(pooled_count, _BY_CHANCE):
        excess = np.where(in_doubt, pooled_chi2 / pooled_count - 1, excess)
    with np.errstate(divide="ignore", invalid="ignore"):
        # In a harmonic mean, one value with a huge noise counts for nothing.
        own = bars**2 + excess / gaps.mean(1 / (bars**2 + noise**2))
        share = np.where(noise == 0, 1.0, own / (own + noise**2))
    return np.hypot(share * error, np.sqrt(share) * noise)
