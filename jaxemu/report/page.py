"""A report's content, and its rendering as one HTML file that needs no other."""

import base64
import io
import json
import warnings
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from jaxemu.core.space import Space
from jaxemu.report.verdict import Finding

_DPI = 120
_SHOWN_DPI = 90  # CSS pixels for each inch of a figure
_LONGEST_RECORD = 2000  # characters of one entry of the model's record


class Picture(NamedTuple):
    figure: Figure
    caption: str


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    folded: str = ""  # if given, only this line shows until it is clicked


class Section(NamedTuple):
    title: str
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    text: str = ""
    cards: Sequence[Any] = ()  # smaller Sections, which follow this one's own content


class Content(NamedTuple):
    """All that a report says. The `verdict` comes first on the page."""

    summary: str
    verdict: list[Finding]
    sections: list[Section]


def render(title: str, content: Content, info: Mapping[str, Any]) -> str:
    """The page. Everything put into it is escaped, so names stay text."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["png"] = _png
    environment.filters["width"] = lambda figure: round(_SHOWN_DPI * figure.get_figwidth())
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    record = {key: _entry(value) for key, value in info.items()}
    return environment.from_string(template).render(title=title, record=record, **content._asdict())


def _entry(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= _LONGEST_RECORD:
        return text
    return f"{text[:_LONGEST_RECORD]}… (the model's info has the rest)"


def ranges_table(space: Space) -> Table:
    """The range of each parameter, with a column of units if any has one."""
    rows = [[r.label(name), f"{r.low:g}", f"{r.high:g}", r.unit] for name, r in space.conditions]
    width = 4 if any(limits.unit for limits in space.ranges) else 3
    return Table(["Parameter", "From", "To", "Unit"][:width], [row[:width] for row in rows])


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    figure.set_dpi(_DPI)
    # `savefig` would draw the figure twice: once for the layout, and once for the file.
    with warnings.catch_warnings():
        # A name may be in a script that the figures' font lacks. The tables show it whole.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        FigureCanvasAgg(figure).print_png(image, metadata={"Software": None})
    return base64.b64encode(image.getvalue()).decode()
