"""Writing files so that a failure loses nothing."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

AnyPath: TypeAlias = str | os.PathLike[str]


def writable(path: AnyPath, *, special: bool = True) -> Path:
    """The real place of `path`, if it can be written. `special` admits pipes and devices."""
    given, real = Path(path), Path(path).resolve()
    if given.is_dir():
        fault = errno.EISDIR
    elif given.exists() and not given.is_file():
        if special:
            return given
        raise ValueError(f"{path} is not a regular file")
    elif not real.parent.is_dir():
        fault = errno.ENOENT
    elif not all(os.access(place, os.W_OK) for place in (real.parent, real) if place.exists()):
        fault = errno.EACCES
    else:
        return real
    raise OSError(fault, os.strerror(fault), os.fspath(path))


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    target = writable(path)
    if target.exists() and not target.is_file():
        with target.open("wb") as file:
            yield file
        return
    draft = target.with_name(f".{target.name[:50]}.{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
