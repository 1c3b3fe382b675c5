"""Writing a file so that it is either complete or absent."""

from __future__ import annotations

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tracetune.base.errors import Error, UsageError

_SQLITE_HEADER = b"SQLite format 3\0"


@contextmanager
def atomic_write(path: str | os.PathLike[str], error: type[Error] = UsageError) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` when the block ends without an exception.

    Where the file system allows it, the file has no name until it is complete, so even a killed
    process leaves no part of it. An `OSError` comes out as `error`.
    """
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device must not be replaced, and opening a folder gives the right error.
            with open(path, "wb") as stream:
                yield stream
        else:
            with _replacement(Path(os.path.realpath(path))) as file:
                yield file
    except OSError as cause:
        raise error(f"cannot write {os.fspath(path)}: {cause.strerror or cause}") from cause


def ensure_writable(path: str | os.PathLike[str]) -> None:
    """Refuses, before any long work, a path that `atomic_write` would refuse after it."""
    try:
        obstacle = _obstacle(Path(os.path.realpath(path)))
    except OSError as cause:
        obstacle = cause.strerror
    if obstacle:
        raise UsageError(f"cannot write {os.fspath(path)}: {obstacle}")


def _obstacle(place: Path) -> str | None:
    _spare_database(place)
    if place.is_dir():
        return "it is a folder"
    if not place.parent.is_dir():
        return f"there is no folder {place.parent}"
    needed = [place, place.parent] if place.is_file() else [place] if place.exists() else [place.parent]
    return None if all(os.access(part, os.W_OK) for part in needed) else "permission denied"


def _spare_database(path: Path) -> None:
    """No output is a database, so one at that path is a slip that would cost all its records."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER:
                raise FileExistsError(errno.EEXIST, "it is a SQLite database")


@contextmanager
def _replacement(path: Path) -> Iterator[BinaryIO]:
    _spare_database(path)
    temporary = f".tracetune-{secrets.token_hex(8)}"
    with ExitStack() as cleanup:
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, folder)
        cleanup.callback(_remove, temporary, folder)
        unnamed = _open_unnamed(folder)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        descriptor = os.open(temporary, flags, 0o666, dir_fd=folder) if unnamed is None else unnamed
        cleanup.callback(os.close, descriptor)
        if path.exists():
            if not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, "the file is read-only")
            os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode))
        with open(descriptor, "wb", closefd=False) as file:
            yield file
        os.fsync(descriptor)
        if unnamed is not None:
            # A link cannot replace a file, so an existing one takes the detour over a second name.
            with suppress(FileExistsError):
                os.link(f"/proc/self/fd/{descriptor}", path.name, dst_dir_fd=folder)
                return
            os.link(f"/proc/self/fd/{descriptor}", temporary, dst_dir_fd=folder)
        os.replace(temporary, path.name, src_dir_fd=folder, dst_dir_fd=folder)


def _open_unnamed(folder: int) -> int | None:
    try:
        return os.open(".", os.O_RDWR | os.O_TMPFILE, 0o666, dir_fd=folder)
    except OSError as cause:
        if cause.errno == errno.EOPNOTSUPP:
            return None
        raise


def _remove(name: str, folder: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)
