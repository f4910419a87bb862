"""`jaxemu info`"""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

import jaxemu
from jaxemu.cli.common import ModelName


def main(
    model: ModelName,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Describe a model: its parameters, how it was fitted, its scores and its credits."""

    fitted = jaxemu.load(model)
    parameters = {own.label(name): [own.low, own.high] for name, own in fitted.space.conditions}
    record = {"model": repr(fitted), "parameters": parameters, **fitted.info}
    print(json.dumps(record, indent=2) if as_json else "\n".join(_lines(record)))


def _lines(record: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in record.items():
        if isinstance(value, list) and any(isinstance(item, str | dict) for item in value):
            value = {str(number): item for number, item in enumerate(value, 1)}
        if isinstance(value, dict) and value:
            yield f"{indent}{_text(name)}:"
            yield from _lines(value, indent + "  ")
        elif value not in (None, {}, ""):
            yield f"{indent}{_text(name)}: {_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)  # a file's text never drives the terminal
