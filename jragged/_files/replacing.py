"""Puts a new file in the place of an old one in one step."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace(op: str, draft: str, path: str) -> None:
    try:
        os.replace(draft, path)
    except PermissionError as error:
        message = (
            f"jragged.{op}: nothing was changed, because the file may not be replaced. On Windows that is so while it "
            "is read-only or open, as by open_memmap. Let go of it, or save under another name"
        )
        raise PermissionError(error.errno, message, path) from None


@contextlib.contextmanager
def replacing(op: str, path: str) -> Iterator[str]:
    """A name to write to, whose file takes the place of `path` once it is whole and on the disk.

    The name lies in a new folder, where other files may be made. The folder is removed at the end.
    """
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, f"jragged.{op}: there is no such folder", folder)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(errno.EISDIR if os.path.isdir(path) else errno.EINVAL, f"jragged.{op}: not a regular file", path)
    # A folder, because safetensors may make a temporary file of its own beside the one that it is asked for.
    scratch = os.path.join(folder, f".jragged-{uuid.uuid4().hex}")
    # On Windows a file that is made in a private folder stays private wherever it is moved.
    os.mkdir(scratch, 0o777 if os.name == "nt" else 0o700)
    try:
        draft, fresh = os.path.join(scratch, "draft"), os.path.join(scratch, "fresh")
        yield draft
        _sync(draft, os.O_RDWR)
        # An empty file shows the mode that the umask gives, which cannot be read without changing it.
        open(fresh, "x").close()
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            shutil.copymode(path if os.path.exists(path) else fresh, draft)
        _replace(op, draft, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.suppress(OSError):  # Nor can all of them sync a folder.
        _sync(folder, os.O_RDONLY)
