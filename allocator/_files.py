"""Writing files so that a failure loses nothing."""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Iterable, Iterator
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
    else:
        with replacing_entry(target) as file:
            yield file


@contextlib.contextmanager
def replacing_entry(target: Path) -> Iterator[IO[bytes]]:
    """As `replacing`, but a link is itself replaced, and what it led to is left alone."""
    prefix = f".{target.name[:50]}."
    with unclaimed(target.parent, prefix) as drafts_of_killed_writers:
        discard(drafts_of_killed_writers)
    with claimed(target, prefix) as (draft, file):
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    sync_folder(target.parent)


@contextlib.contextmanager
def claimed(beside: Path, prefix: str, suffix: str = "") -> Iterator[tuple[Path, IO[bytes]]]:
    """A new file with the permissions of `beside`, which `unclaimed` omits while it is open."""
    while True:
        path = beside.with_name(f"{prefix}{os.urandom(6).hex()}{suffix}")
        with path.open("xb") as file:
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            if not path.exists():  # Another writer discarded it before it was locked.
                continue
            if beside.is_file() and not beside.is_symlink():
                path.chmod(beside.stat().st_mode)
            yield path, file
            return


@contextlib.contextmanager
def unclaimed(folder: Path, prefix: str, suffix: str = "") -> Iterator[list[Path]]:
    """The files that `claimed` made under such a name, and whose writers are done or dead."""
    pattern = re.compile(re.escape(prefix) + "[0-9a-f]{12}" + re.escape(suffix))
    found = []
    with contextlib.ExitStack() as locks:
        with contextlib.suppress(OSError):  # Tidying up is never a reason to fail.
            for path in folder.iterdir():
                if pattern.fullmatch(path.name) and _lock_if_idle(path, locks):
                    found.append(path)
        yield found


def _lock_if_idle(path: Path, locks: contextlib.ExitStack) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    try:
        fcntl.flock(locks.enter_context(path.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
    return True


def discard(paths: Iterable[Path]) -> None:
    """Removes those of `paths` that can be removed."""
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def sync_folder(folder: Path) -> None:
    """Makes the names in `folder` survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
