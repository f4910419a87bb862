"""Write tables block by block, so that a table need not fit in memory."""

import csv
import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Float, Shaped

from jaxemu.core.atomic import atomic_write
from jaxemu.tables.text import FORMULA_MARKS

Block = Mapping[str, np.ndarray]
Headings = Mapping[str, Sequence[str]]

_NUMBERS_AT_ONCE = 2**17  # how many are turned into text in one step


class BlockTable:
    """A table whose rows come in blocks, and can be written once.

    A column may have any trailing shape. Text formats spread it over the columns `name[i,j]`.
    `axes` are small arrays that belong to no row, such as k. Text formats keep them in comments.
    `headings` are other names for the spread columns of a text format, and replace those comments.
    """

    def __init__(
        self, blocks: Iterable[Block], axes: Block | None = None, headings: Headings | None = None
    ) -> None:
        rest = iter(blocks)
        self.first = next(rest)
        self.blocks = chain([self.first], rest)
        self.axes = axes or {}
        self.headings = headings or {}

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the table, atomically, in the format that the file's suffix names."""
        writer = writer_for(path)
        if twice := set(self.first) & set(self.axes):
            raise ValueError(f"{path} cannot hold two arrays called {twice.pop()}.")
        try:
            with atomic_write(path) as file:
                writer(file, self)
        except OSError as error:
            raise OSError(f"{path} cannot be written: {error.strerror or error}.") from error

    def flat_names(self) -> list[str]:
        """A name for each column of a text file."""
        names: list[str] = []
        for name, values in self.first.items():
            indices = (",".join(map(str, index)) for index in np.ndindex(values.shape[1:]))
            names += self.headings.get(name) or [f"{name}[{i}]" if i else name for i in indices]
        return names

    def text(self, delimiter: str) -> Iterator[str]:
        """CSV for a comma. For a space, columns under a header that is a comment."""
        if not self.headings:
            for name, values in self.axes.items():
                yield f"# {name} = {np.ravel(values).tolist()}\n"
        yield ("# " if delimiter == " " else "") + _quoted(self.flat_names(), delimiter) + "\n"
        yield from self.rows(delimiter)

    def rows(self, delimiter: str) -> Iterator[str]:
        return (text for block in self.blocks for text in text_rows(block.values(), delimiter))


def write_table(path: str | os.PathLike[str], columns: Block) -> None:
    """Write named columns, atomically, in the format that the file's suffix names."""
    BlockTable([columns]).write(path)


def writer_for(path: str | os.PathLike[str]) -> Callable[[BinaryIO, BlockTable], None]:
    """The function that writes the format which the suffix names."""
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise ValueError(f"Cannot tell the format of {path}: end it in {', '.join(_WRITERS)}.")
    return _WRITERS[suffix]


def _text(file: BinaryIO, table: BlockTable, delimiter: str) -> None:
    file.writelines(map(str.encode, table.text(delimiter)))


def _ecsv(file: BinaryIO, table: BlockTable) -> None:
    from astropy.table import Table

    head = io.StringIO()
    names = table.flat_names()
    words = [name for name, values in table.first.items() if values.dtype.kind == "U"]
    kinds = [str if name in words else float for name in names]
    meta = {name: np.ravel(values).tolist() for name, values in table.axes.items()}
    Table(names=names, dtype=kinds, meta=meta).write(head, format="ascii.ecsv")
    file.writelines(map(str.encode, chain([head.getvalue()], table.rows(" "))))


def _hdf5(file: BinaryIO, table: BlockTable) -> None:
    import h5py

    # With a cache of chunks, a full disk shows only as a dataset closes, and then HDF5 crashes.
    with _first_failure(), h5py.File(file, "w", rdcc_nbytes=0) as output:
        output.update(_encoded(table.axes))
        for name, values in _encoded(table.first).items():
            shape = values.shape[1:]
            chunks = (max(1, min(len(values), 2**17 // values[0].size)), *shape)
            output.create_dataset(
                name, (0, *shape), values.dtype, maxshape=(None, *shape), chunks=chunks
            )
        for block in map(_encoded, table.blocks):
            for name, values in block.items():
                output[name].resize(len(output[name]) + len(values), axis=0)
                output[name][-len(values) :] = values


@contextmanager
def _first_failure() -> Iterator[None]:
    """Raise the first error. h5py goes on after a failed write, and wraps it in SystemErrors."""
    try:
        yield
    except SystemError as error:
        cause: BaseException = error
        while isinstance(cause, SystemError) and cause.__cause__:
            cause = cause.__cause__
        raise cause from None


def _npz(file: BinaryIO, table: BlockTable) -> None:
    """A zip file is written one array at a time, so each column waits in a temporary file."""
    with ExitStack() as stack:
        folder = Path(file.name).parent
        spools = {n: stack.enter_context(tempfile.TemporaryFile(dir=folder)) for n in table.first}
        rows = 0
        for block in table.blocks:
            rows += _length(block)
            for name, values in block.items():
                spools[name].write(np.ascontiguousarray(values).data)
        archive = stack.enter_context(zipfile.ZipFile(file, "w"))
        for name, values in table.axes.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, np.asarray(values))
        for name, values in table.first.items():
            shape = (rows, *values.shape[1:])
            header = {"descr": values.dtype.str, "fortran_order": False, "shape": shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                spools[name].seek(0)
                shutil.copyfileobj(spools[name], member, 2**20)
            spools[name].close()


def _fits(file: BinaryIO, table: BlockTable) -> None:
    """A FITS table is a header and big-endian records. The header gets its row count at the end."""
    from astropy.io import fits

    arrays = {**table.first, **table.axes}
    words = [values for values in arrays.values() if values.dtype.kind == "U"]
    if odd := [str(name) for name in chain(arrays, *words) if not name.isascii()]:
        raise ValueError(f"FITS has no column name for {odd[0]!r}. Choose another format.")
    columns = _encoded(table.first).items()
    record = np.dtype([(n, v.dtype.newbyteorder(">"), v.shape[1:]) for n, v in columns])
    header = fits.BinTableHDU(np.zeros(1, record)).header
    header["NAXIS2"] = 0
    images = [
        fits.BinTableHDU(values.view([(name, values.dtype)]), name=name)
        if values.dtype.kind == "S"
        else fits.ImageHDU(np.atleast_1d(values), name=name)
        for name, values in _encoded(table.axes).items()
    ]
    front = io.BytesIO()
    fits.HDUList([fits.PrimaryHDU(), *images]).writeto(front)
    file.write(front.getvalue() + header.tostring().encode())
    for block in table.blocks:
        records = np.empty(_length(block), record)
        for name, values in block.items():
            records[name] = values
        file.write(records.tobytes())
        header["NAXIS2"] += len(records)
    file.write(bytes(-file.tell() % 2880))
    file.seek(len(front.getvalue()))
    file.write(header.tostring().encode())


def _encoded(block: Block) -> Block:
    """HDF5 and FITS keep text as bytes."""
    return {
        name: np.char.encode(values) if values.dtype.kind == "U" else values
        for name, values in block.items()
    }


def _length(block: Block) -> int:
    return len(next(iter(block.values())))


def text_rows(columns: Iterable[np.ndarray], delimiter: str) -> Iterator[str]:
    """The columns side by side as text, many lines at a time. Every number reads back exactly."""
    flat = [values.reshape(len(values), -1) for values in columns]
    step = max(1, _NUMBERS_AT_ONCE // sum(part.shape[1] for part in flat))
    for start in range(0, len(flat[0]), step):
        texts = [_texts(part[start : start + step], delimiter) for part in flat]
        yield "\n".join(map(delimiter.join, zip(*texts, strict=True))) + "\n"


def _quoted(names: Sequence[str], delimiter: str) -> str:
    """One line of names, quoted so that every reader takes them as text."""
    if any("\n" in name or "\r" in name for name in names):
        raise ValueError("A column's name in a text table cannot hold a line break.")
    if delimiter == ",":  # spreadsheets open these
        names = ["'" * name.startswith(FORMULA_MARKS) + name for name in names]
    # Unquoted, a leading # would be taken for the mark of a comment.
    quoting: Any = csv.QUOTE_ALL if names[0].startswith("#") else csv.QUOTE_MINIMAL
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter, lineterminator="", quoting=quoting).writerow(names)
    return line.getvalue()


def _texts(values: Shaped[np.ndarray, "n m"], delimiter: str) -> Iterable[str]:
    """The text of each row."""
    if values.dtype.kind == "U":
        return [_quoted(row, delimiter) for row in values.tolist()]
    if values.dtype == np.float32 or (values.dtype == np.float64 and values.shape[1] > 1):
        return _scientific(values, delimiter)
    # A column of parameters or wavenumbers is easier to read as 0.1 than as 1E-1.
    return map(delimiter.join, zip(*(map(repr, own) for own in values.T.tolist()), strict=True))


def _scientific(values: Float[np.ndarray, "n m"], delimiter: str) -> list[str]:
    """Format with SciPy's Matrix Market writer, which is several times faster than `savetxt`."""
    from scipy.io import mmwrite

    # With fewer digits, a float32 that is read through float64 can be rounded to its neighbour.
    digits = 9 if values.dtype == np.float32 else None
    file = io.BytesIO()
    mmwrite(file, values.reshape(-1, 1), precision=digits, symmetry="general")
    # After its header it writes one number to a line, so every m-th line end is a row's end.
    lines = file.getvalue()
    ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
    row_ends = ends[-values.size - 1 :: values.shape[1]].tolist()
    text = lines.decode().replace("\n", delimiter)
    return [text[start + 1 : stop] for start, stop in pairwise(row_ends)]


_WRITERS: dict[str, Callable[[BinaryIO, BlockTable], None]] = {
    ".csv": partial(_text, delimiter=","),
    ".txt": partial(_text, delimiter=" "),
    ".dat": partial(_text, delimiter=" "),
    ".ecsv": _ecsv,
    ".fits": _fits,
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    ".npz": _npz,
}
