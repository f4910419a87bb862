"""The files that a command's DATA arguments name, and how they belong together.

A path with a field such as `{z}` stands for several files of the same runs, which hold more
outputs. Several arguments may hold more runs or more outputs. Their parameters tell which.
"""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from jaxemu.cli.data import Form, read_data
from jaxemu.cli.layouts import Data
from jaxemu.cli.parameters import design_table
from jaxemu.cli.selection import Selection
from jaxemu.core.space import Space
from jaxemu.tables.column_names import is_coordinate
from jaxemu.tables.ranges import Ranges

_FIELD = re.compile(r"\{(\w+)(?::[^{}]*)?\}")
_NUMBER = r"-?(?:0|[1-9]\d*)(?:[.p]\d+)?"  # as in z0.5 and z0p5. z05 might mean either 5 or 0.5.
_REDSHIFT_IN_NAME = re.compile(rf"(?<![a-zA-Z])z[_=]?({_NUMBER})(?!\d)")
_SAME_POINT = 1e-4  # of each range, which allows for parameters that were written with few digits


class Source(NamedTuple):
    """One table, campaign or set of runs' files, with the --design and --noise that go with it."""

    path: str
    design: Path | None = None
    noise: str | None = None
    # What tells it from the other files of the same runs, such as "z" and "0.5"
    field: str = ""
    label: str = ""

    @property
    def number(self) -> float | None:
        """The label's value, if it is a number."""
        return float(self.label.replace("p", ".")) if re.fullmatch(_NUMBER, self.label) else None

    @property
    def redshift(self) -> float | None:
        """The redshift that the file's name gives, as {z} or as the scale factor {a}."""
        if self.number is None or self.field not in ("z", "a"):
            return None
        return self.number if self.field == "z" else 1 / self.number - 1

    def filled(self, text: str) -> str:
        """Another option's path, with this source's label in its field."""
        return _FIELD.sub(lambda field: self.label if field[1] == self.field else field[0], text)


class Part(NamedTuple):
    """A source, opened."""

    source: Source
    data: Data

    def outputs(self, selection: Selection, mean: str | None = None) -> list[str]:
        """The arrays that --output names, or else those that no other option has a use for."""
        patterns = selection.outputs
        if self.source.field:  # one of several files may hold only its share of the outputs
            patterns = [pattern for pattern in patterns if self.data.has(pattern)] or patterns
        options = (self.source.noise, mean, selection.k, selection.z, selection.coordinate)
        spare = [name for name in (*options, *selection.missing) if name]
        return self.data.choose(patterns, spare, has_grid=selection.coordinate != "none")


def find_sources(
    arguments: Sequence[str], designs: Sequence[Path], noises: Sequence[str]
) -> list[list[Source]]:
    """The sources that each argument stands for."""
    return [
        _expanded(Source(*given))
        for given in zip(
            arguments,
            _one_for_each(designs, len(arguments), "--design"),
            _one_for_each(noises, len(arguments), "--noise"),
            strict=True,
        )
    ]


def _one_for_each(values: Sequence, count: int, option: str) -> list:
    if len(values) not in (0, 1, count):
        raise ValueError(f"Give {option} once, or once for each of the {count} DATA, in order.")
    return list(values) if len(values) == count else [next(iter(values), None)] * count


def _expanded(pattern: Source) -> list[Source]:
    """A source for each value of the path's field that has a file. Numbers come in rising order."""
    if Path(pattern.path).exists():
        return [pattern]
    if not (fields := set(_FIELD.findall(pattern.path))):
        raise ValueError(f"No file or folder {pattern.path}.")
    if not (fields := fields - {"run"}):
        return [pattern]
    if len(fields) > 1:
        raise ValueError(f"{pattern.path} may hold {{run}} and one other field, such as {{z}}.")
    field = fields.pop()
    found = [pattern._replace(field=field, label=own) for own in _labels(pattern.path, field)]
    numbered = [source for source in found if source.number is not None]
    if numbered and (len(numbered) == len(found) or is_coordinate(field)):
        _refuse_unread_numbers([source for source in found if source.number is None])
        found = sorted(numbered, key=lambda source: source.number or 0)
    if not found:
        raise ValueError(f"No file matches {pattern.path}.")
    return [
        source._replace(
            path=source.filled(source.path),
            design=source.design and Path(source.filled(str(source.design))),
        )
        for source in found
    ]


def _labels(pattern: str, field: str) -> list[str]:
    """The values of `field` for which a path exists."""
    pieces = _FIELD.split(pattern)
    texts = pieces[::2]
    form = re.escape(texts[0])
    for name, text in zip(pieces[1::2], texts[1:], strict=True):
        if name != field:
            form += r"\d+"
        else:
            form += "(?P=label)" if "(?P<label>" in form else "(?P<label>[^/]+?)"
        form += re.escape(text)
    paths = glob.glob("*".join(map(glob.escape, texts)))
    return sorted({match["label"] for path in paths if (match := re.fullmatch(form, path))})


def _refuse_unread_numbers(others: Sequence[Source]) -> None:
    """Beside z0.5, a file z0.5_errors is another matter, but z05 would be a redshift left out."""
    for source in others:
        if source.label.isdecimal():
            raise ValueError(
                f"It is unclear which {source.field} {source.filled(source.path)} has. "
                "Name the files one by one."
            )


def open_sources(
    arguments: Sequence[Sequence[Source]],
    ranges: Ranges,
    form: Form,
    join: str | None,
    space: Space,
) -> list[list[Part]]:
    """Open the sources, in groups. Each group holds other runs, and each part other outputs.

    `join` is "runs" or "outputs", for what each further argument adds. With None it is inferred.
    The runs are compared on the scale of `space`.
    """
    _refuse_files_of_single_runs(arguments, ranges, form.columns, join)
    groups = [
        [Part(own, read_data(own.path, own.design, ranges, form)) for own in each]
        for each in arguments
    ]
    if len(groups) == 1 or (join or _inferred_join(groups, space)) == "runs":
        return groups
    parts = [part for group in groups for part in group]
    return [_labelled_by_their_paths(parts)]


def _refuse_files_of_single_runs(
    arguments: Sequence[Sequence[Source]], ranges: Ranges, columns: Sequence[str], join: str | None
) -> None:
    """The shell's pk_*.txt lists run 10 before run 2, so its order cannot be the design's."""
    designs = {each[0].design for each in arguments}
    if join is None and len(arguments) > 2 and len(designs) == 1 and (design := designs.pop()):
        theta = design_table(design, ranges, columns).design(ranges.space.names)
        if len(theta) == len(arguments):
            raise ValueError(
                f"There are as many files as runs in {design}. If each file is one run, name them "
                "as in 'pk_{run}.txt', with the quotes. If not, pass --join outputs."
            )


def _inferred_join(groups: Sequence[Sequence[Part]], space: Space) -> str:
    """Arguments that mostly share their runs hold more outputs. Those that do not, more runs."""
    points = [space.to_unit(group[0].data.theta) for group in groups]
    are_same = {
        2 * (same_points(later, earlier) >= 0).sum() > min(len(earlier), len(later))
        for place, later in enumerate(points)
        for earlier in points[:place]
    }
    if len(are_same) > 1:
        raise ValueError(
            "Some of these files hold the same runs, and some hold others. Name those of the same "
            "runs together, as in 'wide_z{z}.txt' 'narrow_z{z}.txt', or pass --join."
        )
    return "outputs" if are_same.pop() else "runs"


def same_points(
    points: Float[np.ndarray, "n d"], among: Float[np.ndarray, "rows d"]
) -> Int[np.ndarray, " n"]:
    """For each point of the unit cube, the row of `among` that it repeats, or else -1."""
    distances, rows = KDTree(among).query(points, p=np.inf, distance_upper_bound=_SAME_POINT)
    return np.where(np.isfinite(distances), rows, -1)


def _labelled_by_their_paths(parts: Sequence[Part]) -> list[Part]:
    """Label files that were named one by one: by the redshift in their names, or by those names."""
    paths = [part.source.path for part in parts]
    if len(set(paths)) < len(paths):
        raise ValueError(f"{next(path for path in paths if paths.count(path) > 1)} is given twice.")
    redshifts = [_REDSHIFT_IN_NAME.findall(path)[-1:] for path in paths]
    if all(redshifts) and len({own for (own,) in redshifts}) == len(paths):
        field = "z"
        labels = [own for (own,) in redshifts]
    else:
        field = "file"
        folder = os.path.commonpath([Path(path).absolute().parent for path in paths])
        labels = [str(Path(path).absolute().relative_to(folder)) for path in paths]
        stems = [str(Path(label).with_suffix("")) for label in labels]
        labels = stems if len(set(stems)) == len(stems) else labels
    labelled = [
        Part(part.source._replace(field=field, label=label, noise=_noise_of(part)), part.data)
        for part, label in zip(parts, labels, strict=True)
    ]
    return sorted(labelled, key=lambda part: part.source.redshift or 0)


def _noise_of(part: Part) -> str | None:
    return part.source.noise and part.source.filled(part.source.noise)
