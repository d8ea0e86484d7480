"""A nest of plain values and arrays in a zip file, with no pickle. Arrays pass through memory a piece at a time."""

import itertools
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_optx.interface import Remote, Variable, backend, system
from keras_optx.state import blocks

_HEADER = "header.json"
_PIECE_BYTES = 1 << 24
_MOST_HEADER_BYTES = 1 << 28


class DamagedError(ValueError):
    pass


class NotFiniteError(ValueError):
    pass


class Finite:
    """Marks a variable whose NaN or infinity makes `write` raise a `NotFiniteError`."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable


def is_plain(value: Any) -> bool:
    """Whether `value` consists only of numbers, text, arrays and plain collections, which an archive restores."""
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"
    return value is None or type(value) in (bool, int, float, str)


def write(path: Path, nest: Any) -> None:
    """Writes `nest` to a file that appears whole or not at all, even if the power fails."""
    _write_through(path.with_suffix(".partial"), path, nest)


def try_writing(path: Path, nest: Any) -> None:
    """Raises what `write` would, and leaves no file."""
    aside = path.with_suffix(".partial")
    _write_through(aside, aside, nest)


def _write_through(aside: Path, path: Path, nest: Any) -> None:
    """Writes the file at `aside` and renames it to `path`. Nothing is left at `aside`."""
    try:
        _write_zip(aside, nest)
        system.replace_durably(aside, path)
    finally:
        aside.unlink(missing_ok=True)


def _write_zip(path: Path, nest: Any) -> None:
    arrays: list[tuple[dict[str, Any], Any]] = []
    header = _encoded(nest, arrays)
    pieces = ((entry, piece) for entry, source in arrays for piece in _checked_pieces(source))
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, own in itertools.groupby(pieces, lambda pair: pair[0]["array"]):
                with archive.open(name, "w", force_zip64=True) as member:
                    for entry, piece in own:
                        entry["dtype"] = piece.dtype.name
                        member.write(np.ravel(piece).view(np.uint8).data)
            archive.writestr(_HEADER, json.dumps(header))
    except OSError:
        for _ in pieces:  # Other processes wait for this one to read the variables that they share.
            pass
        raise


def _encoded(value: Any, arrays: list[tuple[dict[str, Any], Any]]) -> Any:
    """The header's form of `value`. Each array is added to `arrays`, with its entry in the header."""
    if isinstance(value, list):
        return [_encoded(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encoded(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": _encoded(list(map(list, value.items())), arrays)}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {"number": value.item(), "dtype": value.dtype.name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    shape = (value.variable if isinstance(value, Finite) else value).shape
    entry = {"array": f"arrays/{len(arrays)}", "shape": list(shape)}
    arrays.append((entry, value))
    return entry


def _checked_pieces(source: Any) -> Iterator[np.ndarray]:
    if not isinstance(source, Finite):
        yield from _pieces(source)
        return
    for piece in _pieces(source.variable):
        if not np.isfinite(piece).all():
            raise NotFiniteError(f"variable '{source.variable.path}' is not finite")
        yield piece


def _pieces(source: Any) -> Iterator[np.ndarray]:
    if isinstance(source, Remote):
        yield from blocks.pieces(source)
        return
    whole = backend.read(source) if backend.is_variable(source) else source
    shape = tuple(whole.shape)
    if 4 * math.prod(shape) <= _PIECE_BYTES:
        yield backend.on_host(whole)
        return
    rows = max(_PIECE_BYTES // (4 * math.prod(shape[1:])), 1)
    yield from (backend.on_host(whole[first : first + rows]) for first in range(0, shape[0], rows))


def read(archive: zipfile.ZipFile) -> Any:
    """Verifies all checksums, and returns the saved nest, whose arrays stay in the file until they are used."""
    try:
        if damaged := archive.testzip():
            raise DamagedError(f"its part '{damaged}' has a wrong checksum")
        if archive.getinfo(_HEADER).file_size > _MOST_HEADER_BYTES:
            raise DamagedError(f"its header has more than {_MOST_HEADER_BYTES} bytes")
        return json.loads(archive.read(_HEADER), object_hook=lambda entry: _decoded(entry, archive))
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
    ) as error:
        raise DamagedError(str(error)) from error


def _decoded(entry: dict[str, Any], archive: zipfile.ZipFile) -> Any:
    if "array" in entry:
        return InArchive(archive, entry["array"], tuple(entry["shape"]), np.dtype(entry["dtype"]))
    if "number" in entry:
        return np.dtype(entry["dtype"]).type(entry["number"])
    return tuple(entry["tuple"]) if "tuple" in entry else dict(entry["dict"])


def loaded(nest: Any) -> Any:
    """The saved value, with its arrays read into memory."""
    if isinstance(nest, dict):
        return {key: loaded(value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return type(nest)(map(loaded, nest))
    return np.asarray(nest) if isinstance(nest, InArchive) else nest


class InArchive(blocks.Unread):
    def __init__(self, archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._archive, self._name, self.shape, self.dtype = archive, name, shape, dtype
        is_shape = all(type(size) is int and size >= 0 for size in shape)
        if dtype.hasobject or not is_shape or archive.getinfo(name).file_size != math.prod(shape) * dtype.itemsize:
            raise DamagedError(f"its part '{name}' is not the array that the header describes")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        with self._archive.open(self._name) as member:
            return np.asarray(self._next(member, self.shape), dtype)

    def restore_into(self, variable: Variable) -> bool:
        """Sends the rows of a remote table to its servers, a block at a time. Returns whether `variable` is one."""
        if isinstance(variable, Remote):
            with self._archive.open(self._name) as member:
                for rows in variable.blocks():
                    variable.write_rows(rows, self._next(member, (len(rows), *self.shape[1:])))
        return isinstance(variable, Remote)

    def _next(self, member: Any, shape: tuple[int, ...]) -> np.ndarray:
        content = (array := np.empty(shape, self.dtype)).reshape(-1).view(np.uint8)
        for first in range(0, len(content), _PIECE_BYTES):
            member.readinto(content[first : first + _PIECE_BYTES].data)
        return array
