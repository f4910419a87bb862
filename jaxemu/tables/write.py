"""Write tables block by block, so that a table need not fit in memory."""

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxemu.core.atomic import atomic_write
from jaxemu.tables.text_rows import text_line, text_rows

Block = Mapping[str, np.ndarray]
Headings = Mapping[str, Sequence[str]]
_Writer = Callable[[BinaryIO, Block, Iterable[Block], Block, Headings], None]


def write_table(path: str | os.PathLike[str], columns: Block) -> None:
    """Write named columns, atomically, in the format that the file's suffix names."""
    write_blocks(path, [columns])


def write_blocks(
    path: str | os.PathLike[str],
    blocks: Iterable[Block],
    axes: Block | None = None,
    headings: Headings | None = None,
) -> None:
    """Write blocks of rows as one table.

    A column may have any trailing shape; text formats spread it over columns `name[i,j]`.
    `axes` are small arrays that belong to no row: text formats keep them in comments. If there
    are `headings`, which are other names for the spread columns, text has those instead.
    """
    write, rest = writer_for(path), iter(blocks)
    first = next(rest)
    if twice := set(first) & set(axes or {}):
        raise ValueError(f"{path} cannot hold two arrays called {twice.pop()}.")
    try:
        with atomic_write(path) as file:
            write(file, first, chain([first], rest), axes or {}, headings or {})
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror or error}.") from error


def writer_for(path: str | os.PathLike[str]) -> _Writer:
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise ValueError(f"Cannot tell the format of {path}: end it in {', '.join(_WRITERS)}.")
    return _WRITERS[suffix]


def csv_lines(blocks: Iterable[Block], axes: Block, headings: Headings) -> Iterator[str]:
    rest = iter(blocks)
    first = next(rest)
    return chain(
        _comments(axes, headings), [_header(first, ",", headings)], _rows(chain([first], rest), ",")
    )


def _flat_names(block: Block, headings: Headings) -> list[str]:
    names: list[str] = []
    for name, values in block.items():
        places = (str(list(p)).replace(" ", "") if p else "" for p in np.ndindex(values.shape[1:]))
        names += headings.get(name) or [name + place for place in places]
    return names


def _header(block: Block, delimiter: str, headings: Headings) -> str:
    return text_line(_flat_names(block, headings), delimiter) + "\n"


def _comments(axes: Block, headings: Headings) -> list[str]:
    if headings:
        return []
    return [f"# {name} = {np.ravel(values).tolist()}\n" for name, values in axes.items()]


def _rows(blocks: Iterable[Block], delimiter: str) -> Iterator[str]:
    return (text for block in blocks for text in text_rows(block.values(), delimiter))


def _csv(
    file: BinaryIO, first: Block, blocks: Iterable[Block], axes: Block, headings: Headings
) -> None:
    file.writelines(map(str.encode, csv_lines(blocks, axes, headings)))


def _whitespace(
    file: BinaryIO, first: Block, blocks: Iterable[Block], axes: Block, headings: Headings
) -> None:
    lines = chain(
        _comments(axes, headings), ["# " + _header(first, " ", headings)], _rows(blocks, " ")
    )
    file.writelines(map(str.encode, lines))


def _ecsv(
    file: BinaryIO, first: Block, blocks: Iterable[Block], axes: Block, headings: Headings
) -> None:
    from astropy.table import Table

    head = io.StringIO()
    names = _flat_names(first, headings)
    kinds = [str if name in first and first[name].dtype.kind == "U" else float for name in names]
    meta = {name: np.ravel(values).tolist() for name, values in axes.items()}
    Table(names=names, dtype=kinds, meta=meta).write(head, format="ascii.ecsv")
    file.writelines(map(str.encode, chain([head.getvalue()], _rows(blocks, " "))))


def _hdf5(
    file: BinaryIO, first: Block, blocks: Iterable[Block], axes: Block, headings: Headings
) -> None:
    import h5py

    # With a cache of chunks, a full disk shows only as a dataset closes, and then HDF5 crashes.
    with _first_failure(), h5py.File(file, "w", rdcc_nbytes=0) as output:
        output.update(_encoded(axes))
        for name, values in _encoded(first).items():
            shape = values.shape[1:]
            chunks = (max(1, min(len(values), 2**17 // values[0].size)), *shape)
            output.create_dataset(
                name, (0, *shape), values.dtype, maxshape=(None, *shape), chunks=chunks
            )
        for block in map(_encoded, blocks):
            for name, values in block.items():
                output[name].resize(len(output[name]) + len(values), axis=0)
                output[name][-len(values) :] = values


@contextmanager
def _first_failure() -> Iterator[None]:
    """h5py goes on after a write has failed, and each later call buries that in a SystemError."""
    try:
        yield
    except SystemError as error:
        cause: BaseException = error
        while isinstance(cause, SystemError) and cause.__cause__:
            cause = cause.__cause__
        raise cause from None


def _npz(
    file: BinaryIO, first: Block, blocks: Iterable[Block], axes: Block, headings: Headings
) -> None:
    """A zip file takes one member at a time, so the columns wait in files beside it."""
    with ExitStack() as stack:
        folder = Path(file.name).parent
        spools = {name: stack.enter_context(tempfile.TemporaryFile(dir=folder)) for name in first}
        rows = 0
        for block in blocks:
            rows += _length(block)
            for name, values in block.items():
                spools[name].write(np.ascontiguousarray(values).data)
        archive = stack.enter_context(zipfile.ZipFile(file, "w"))
        for name, values in axes.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, np.asarray(values))
        for name, values in first.items():
            shape = (rows, *values.shape[1:])
            header = {"descr": values.dtype.str, "fortran_order": False, "shape": shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                spools[name].seek(0)
                shutil.copyfileobj(spools[name], member, 2**20)
            spools[name].close()


def _fits(
    file: BinaryIO, first: Block, blocks: Iterable[Block], axes: Block, headings: Headings
) -> None:
    """A binary table is a header and then big-endian records; the header is written again last."""
    from astropy.io import fits

    words = [values for values in (*first.values(), *axes.values()) if values.dtype.kind == "U"]
    if odd := [str(name) for name in chain(first, axes, *words) if not name.isascii()]:
        raise ValueError(f"FITS has no column name for {odd[0]!r}. Choose another format.")
    first = _encoded(first)
    record = np.dtype([(n, v.dtype.newbyteorder(">"), v.shape[1:]) for n, v in first.items()])
    header = fits.BinTableHDU(np.zeros(1, record)).header
    header["NAXIS2"] = 0
    images = [
        fits.BinTableHDU(values.view([(name, values.dtype)]), name=name)
        if values.dtype.kind == "S"
        else fits.ImageHDU(np.atleast_1d(values), name=name)
        for name, values in _encoded(axes).items()
    ]
    front = io.BytesIO()
    fits.HDUList([fits.PrimaryHDU(), *images]).writeto(front)
    file.write(front.getvalue() + header.tostring().encode())
    for block in blocks:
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


_WRITERS: dict[str, _Writer] = {
    ".csv": _csv,
    ".txt": _whitespace,
    ".dat": _whitespace,
    ".ecsv": _ecsv,
    ".fits": _fits,
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    ".npz": _npz,
}
