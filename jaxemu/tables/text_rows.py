"""Rows of numbers as text that gives the same numbers back."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float32

from jaxemu.tables.text_cells import FORMULA_MARKS

_EXPONENTS = range(-45, 39)  # of float32
_SCALES = np.array([10.0 ** (8 - exponent) for exponent in _EXPONENTS])
_TAILS = np.array([b"e%+03d" % exponent for exponent in _EXPONENTS])
_HEADS = np.array([b"%s%d." % (sign, digit) for sign in (b"", b"-") for digit in range(10)], "S3")
_FOURS = np.array([b"%04d" % digits for digits in range(10**4)])
_CELL = np.dtype([("head", "S3"), ("high", "S4"), ("low", "S4"), ("tail", "S4"), ("end", "S1")])
_AT_ONCE = 2**15  # numbers, so that the work stays in the processor's cache


def text_rows(columns: Iterable[np.ndarray], delimiter: str) -> Iterator[str]:
    """The columns side by side, some whole lines at a time."""
    flat = [values.reshape(len(values), -1) for values in columns]
    step = max(1, _AT_ONCE // sum(part.shape[1] for part in flat))
    for start in range(0, len(flat[0]), step):
        texts = [_texts(part[start : start + step], delimiter) for part in flat]
        yield "\n".join(map(delimiter.join, zip(*texts, strict=True))) + "\n"


def text_line(names: Sequence[str], delimiter: str) -> str:
    """Names as cells, which stay text in any reader."""
    if any("\n" in name or "\r" in name for name in names):
        raise ValueError("A column's name in a text table cannot hold a line break.")
    if delimiter == ",":  # spreadsheets open these
        names = ["'" * name.startswith(FORMULA_MARKS) + name for name in names]
    # Unquoted, a leading # would be taken for the mark of a comment.
    quoting: Any = csv.QUOTE_ALL if names[0].startswith("#") else csv.QUOTE_MINIMAL
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter, lineterminator="", quoting=quoting).writerow(names)
    return line.getvalue()


def _texts(values: np.ndarray, delimiter: str) -> Iterable[str]:
    if values.dtype.kind == "U":
        return [text_line(row, delimiter) for row in values.tolist()]
    if values.dtype == np.float32 and np.isfinite(values).all():
        return _scientific(values, delimiter)
    if values.shape[1] == 1:
        return map(repr, values.ravel().tolist())
    return [delimiter.join(map(repr, row)) for row in values.tolist()]


def _scientific(values: Float32[np.ndarray, "n m"], delimiter: str) -> list[str]:
    """Each number as "%.8e" gives it. Formatting them one by one takes far longer than a model."""
    size = abs(values).astype(float)
    place = np.floor(np.log10(size + (size == 0))).astype(int) - _EXPONENTS.start
    digits = np.rint(size * _SCALES[place]).astype(np.int32).clip(max=10**9 - 1)
    cells = np.empty(values.shape, _CELL)
    cells["head"] = _HEADS[digits // 10**8 + 10 * np.signbit(values)]
    cells["high"], cells["low"] = _FOURS[digits // 10**4 % 10**4], _FOURS[digits % 10**4]
    cells["tail"], cells["end"] = _TAILS[place], delimiter
    cells["end"][:, -1] = "\n"
    return cells.tobytes().translate(None, b"\0").decode().splitlines()
