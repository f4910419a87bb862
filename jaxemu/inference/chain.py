"""The result of sampling: named draws, their diagnostics, and files for GetDist."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float

from jaxemu.core.atomic import atomic_write
from jaxemu.core.checks import unknown_name
from jaxemu.inference.corner import corner
from jaxemu.numerics.nuts import r_hat_and_ess

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Draws = Float[np.ndarray, "chains draws"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Chain(Mapping[str, np.ndarray]):
    """What `sample` returns. `chain[name]` is that parameter's draws from all chains, flat."""

    samples: dict[str, Draws]
    log_prob: Draws  # the log-posterior, up to a constant
    divergent: Bool[np.ndarray, "chains draws"]
    bounds: dict[str, tuple[float, float]]  # of the sampled parameters; the others are derived
    gradients: int  # evaluations, warm-up included
    seconds: float  # for the whole call, compilation included

    def __getitem__(self, name: str) -> Float[np.ndarray, " n"]:
        if name not in self.samples:
            raise KeyError(unknown_name(name, list(self)))
        return self.samples[name].ravel()

    def __iter__(self) -> Iterator[str]:
        return iter(self.samples)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def divergences(self) -> int:
        """How many transitions diverged after warm-up."""
        return int(self.divergent.sum())

    @cached_property
    def r_hat(self) -> dict[str, float]:
        """Each parameter's rank-normalised split R-hat (Vehtari et al. 2021)."""
        return {name: r_hat_and_ess(draws)[0] for name, draws in self.samples.items()}

    @cached_property
    def ess(self) -> dict[str, float]:
        """Each parameter's bulk effective sample size, over all chains (Vehtari et al. 2021)."""
        return {name: r_hat_and_ess(draws)[1] for name, draws in self.samples.items()}

    def interval(self, name: str, probability: float = 0.6827) -> tuple[float, float]:
        """The credible interval that holds `probability`, with equal tails."""
        if not 0 < probability < 1:
            raise ValueError(f"The probability must be between 0 and 1; got {probability}.")
        low, high = np.quantile(self[name], [0.5 - probability / 2, 0.5 + probability / 2])
        return float(low), float(high)

    def with_derived(self, **functions: Callable[[Mapping[str, Draws]], Any]) -> "Chain":
        """The chain with more parameters, each an elementwise function of the named draws.

        For example, `chain.with_derived(S_8=lambda s: s["sigma_8"] * (s["Omega_m"] / 0.3) ** 0.5)`.
        """
        samples = dict(self.samples)
        for name, function in functions.items():
            if name in samples:
                raise ValueError(f"The chain has a parameter {name} already.")
            samples[name] = np.asarray(function(samples), float)
            if samples[name].shape != self.log_prob.shape or not np.isfinite(samples[name]).all():
                raise ValueError(f"{name} must have one finite value for each draw.")
        return dataclasses.replace(self, samples=samples)

    def corner(self, names: Sequence[str] | None = None, **options: Any) -> "Figure":
        """The corner plot; `options` are those of `inference.corner`."""
        return corner({"": self}, names, **options)

    def save_getdist(self, root: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write root_1.txt, ..., root.paramnames and root.ranges, for `getdist.loadMCSamples`."""
        root = Path(root)
        if unusable := [name for name in self if re.search(r"[\s*?#]", name)]:
            raise ValueError(f"GetDist's names hold no space, *, ? or #; got {unusable}.")
        # GetDist would read the chains of an earlier, larger run together with these.
        pattern = re.compile(re.escape(root.name) + r"(([_.]\d+)?\.txt|\.paramnames|\.ranges)")
        earlier = [path for path in root.parent.glob("*") if pattern.fullmatch(path.name)]
        if earlier and not overwrite:
            raise ValueError(f"{earlier[0]} exists. Pass overwrite=True to replace that run.")
        root.parent.mkdir(parents=True, exist_ok=True)
        files = {root.with_name(root.name + end): text for end, text in self._getdist_files()}
        for path, text in files.items():
            with atomic_write(path) as file:
                file.write(text.encode())
        for path in set(earlier) - set(files):
            path.unlink()

    def _getdist_files(self) -> Iterator[tuple[str, str]]:
        """The ending of each file's name, and its text."""

        def edge(value: float) -> str:
            return repr(value) if math.isfinite(value) else "N"

        columns = [np.ones_like(self.log_prob), -self.log_prob, *self.samples.values()]
        for number, table in enumerate(np.stack(columns, axis=-1).tolist(), 1):
            yield f"_{number}.txt", "".join(" ".join(map(repr, row)) + "\n" for row in table)
        labels = {name: r"\mathrm{" + name.replace("_", r"\_") + "}" for name in self}
        marks = {name: "" if name in self.bounds else "*" for name in self}
        yield ".paramnames", "".join(f"{name}{marks[name]}\t{labels[name]}\n" for name in self)
        yield ".ranges", "".join(f"{n} {edge(a)} {edge(b)}\n" for n, (a, b) in self.bounds.items())

    def __repr__(self) -> str:
        width = max(map(len, self))
        titles = "".join(f"{title:>12}" for title in ("mean", "std", "16%", "84%"))
        lines = [f"{'':{width}}{titles}{'ESS':>8}{'R-hat':>8}"]
        for name, x in self.items():
            figures = "".join(f"{v:12.5g}" for v in (x.mean(), x.std(), *self.interval(name)))
            lines.append(f"{name:{width}}{figures}{self.ess[name]:8.0f}{self.r_hat[name]:8.3f}")
        chains, draws = self.log_prob.shape
        lines.append(f"{chains} chains of {draws} draws, {self.divergences} divergent")
        return "\n".join(lines)
