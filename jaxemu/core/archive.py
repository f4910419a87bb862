"""The model file: one .npz of plain arrays and a JSON header (docs/file-format.md)."""

import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxemu.core.atomic import atomic_write

FORMAT = "jaxemu"
VERSION = 2
MAX_BYTES = 4 * 2**30
COMPRESSED_BYTES = 2**24  # compressing takes a second for this much, and saves little
_ZIP_SIGNATURE = b"PK\x03\x04"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,  # from NumPy's reader of an array's header
    ValueError,
)


class ModelFileError(ValueError):
    """A file is missing, damaged, too large, too new or not a model."""


def write_archive(
    path: str | os.PathLike[str], header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Write atomically, to exactly `path`."""
    _check_size(path, size := sum(array.nbytes for array in arrays.values()))
    save = np.savez_compressed if size < COMPRESSED_BYTES else np.savez
    text = json.dumps({"format": FORMAT, "version": VERSION, **header})
    with atomic_write(path) as file:
        save(file, allow_pickle=False, header=np.array(text), **arrays)


def read_archive(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays, or a `ModelFileError` that says what is wrong with the file."""
    try:
        with open(path, "rb") as file:
            start = file.read(len(_ZIP_SIGNATURE))
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror}.") from None
    if not start:
        raise ModelFileError(f"{path} is empty: it was cut short, or is not a jaxemu model.")
    if not _ZIP_SIGNATURE.startswith(start):
        raise ModelFileError(f"{path} is not a jaxemu model: it is not an .npz archive.")
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
            header = _read_header(path, archive)
            names = [name for name in archive.namelist() if name != "header.npy"]
            return header, {name.removesuffix(".npy"): _read(archive, name) for name in names}
    except ModelFileError:
        raise
    except (*_DAMAGE, MemoryError) as error:
        raise ModelFileError(f"{path} is damaged or cut short ({error}).") from None


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # reaching the end is also what verifies the checksum
            raise ValueError(f"{name} is longer than it declares")
    return array


def _read_header(path: str | os.PathLike[str], archive: zipfile.ZipFile) -> dict[str, Any]:
    member = archive.read("header.npy") if "header.npy" in archive.namelist() else b""
    is_text = b"'<U" in member[:128]  # other programs' files have headers too, often pickled
    text = str(_read(archive, "header.npy")) if is_text else ""
    header = json.loads(text) if text.startswith("{") else {}
    if header.get("format") != FORMAT:
        raise ModelFileError(f"{path} is not a jaxemu model: it has no jaxemu header.")
    version = header.get("version")
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"its format version is {version!r}")
    if version > VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, newer than the {VERSION} that this jaxemu "
            "reads. Upgrade jaxemu."
        )
    return json.loads(text, object_hook=_from_version_1) if version == 1 else header


def _from_version_1(node: dict[str, Any]) -> dict[str, Any]:
    """One node of a version-1 header, as version 2 has it."""
    if node.get("kind") == "layer":
        node["fields"]["held_out"] = None
    # The released `camb` carried this field, which nothing read.
    node.pop("shared_emulators", None)
    return node


def _check_size(path: str | os.PathLike[str], size: int) -> None:
    if size > MAX_BYTES:
        raise ModelFileError(
            f"{path} is too large: its arrays take {size / 2**30:.1f} GiB, and the limit for a "
            f"model is {MAX_BYTES / 2**30:g} GiB."
        )
