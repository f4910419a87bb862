"""A report's content, and its rendering as one HTML file that needs no other."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from jaxemu.core.space import Space
from jaxemu.report.verdict import Finding

_DPI = 120


class Picture(NamedTuple):
    figure: Figure
    caption: str


class Grid(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Section(NamedTuple):
    title: str
    tables: Sequence[Grid] = ()
    pictures: Sequence[Picture] = ()


class Content(NamedTuple):
    summary: str
    verdict: list[Finding]
    sections: list[Section]


def render(title: str, content: Content, info: Mapping[str, Any]) -> str:
    """The page. Everything put into it is escaped, so names stay text."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["png"] = _png
    environment.filters["width"] = lambda figure: round(90 * figure.get_figwidth())
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    record = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in info.items()
    }
    return environment.from_string(template).render(title=title, record=record, **content._asdict())


def ranges_table(space: Space) -> Grid:
    rows = [
        [r.label(name), f"{r.low:g}", f"{r.high:g}", r.unit] for name, r in space.limits.items()
    ]
    width = 4 if any(limits.unit for limits in space.ranges) else 3
    return Grid(["Parameter", "From", "To", "Unit"][:width], [row[:width] for row in rows])


def runs_table(space: Space, numbers: Sequence[int], theta: Any) -> Grid:
    rows = [[n, *(f"{value:.5g}" for value in row)] for n, row in zip(numbers, theta, strict=True)]
    return Grid(["Run to check", *space.names], rows)


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=_DPI, metadata={"Software": None})
    return base64.b64encode(image.getvalue()).decode()
