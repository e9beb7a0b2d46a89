"""The kernel cache: files on disk, named by a hash of all that went into them.

Entries hold code that will be run, so the folder must be the user's own. Each entry's name also
carries a checksum of its content, so one that was cut short or changed is rebuilt, never loaded.
"""

import atexit
import contextlib
import hashlib
import logging
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

import filelock
import platformdirs

from accel_backend.errors import BuildError

log = logging.getLogger(__name__)

MOST_BYTES = 1 << 30
SHELVES = 256  # each has its own lock and its own share of the bytes, so no build lists them all
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}(\.\w+)+")
_WORKSHOP = "building-"


def fetch(ingredients: Iterable[str], suffix: str, build: Callable[[Path], object]) -> Path:
    """The entry for these ingredients. If there is no sound one, `build` writes it to a path.

    Others who want the entry wait meanwhile, so `build` must not call `fetch`.
    """
    key = _key(ingredients)
    try:
        writable, *read_only = _folders()
        for each in read_only:
            for entry in _sound(_shelf(each, key), key, suffix):
                return entry
        shelf = _shelf(writable, key)
        shelf.mkdir(mode=0o700, exist_ok=True)
        with _lock(shelf):
            return next(_sound(shelf, key, suffix), None) or _add(shelf, key, suffix, build)
    except OSError as error:  # such as a full disk
        raise BuildError(f"the kernel cache failed: {error.strerror}\n{error}") from error


def found(ingredients: Iterable[str], ending: str) -> list[Path]:
    """The sound entries for these ingredients, under any suffix with this ending."""
    key = _key(ingredients)
    return [entry for each in _folders() for entry in _sound(_shelf(each, key), key, ending)]


def folder() -> Path:
    return _folders()[0]


def entries() -> dict[Path, os.stat_result]:
    return {entry: status for shelf in _shelves() for entry, status in _entries(shelf).items()}


def clear() -> None:
    for shelf in _shelves():
        with _lock(shelf):
            _make_room(shelf, most_bytes=-1)


def _key(ingredients: Iterable[str]) -> str:
    return _digest("\0".join(ingredients).encode(errors="surrogateescape"))[:32]


def _shelf(parent: Path, key: str) -> Path:
    return parent / f"{int(key, 16) % SHELVES:02x}"


def _shelves() -> list[Path]:
    return [shelf for shelf in folder().glob("[0-9a-f][0-9a-f]") if shelf.is_dir()]


def _lock(shelf: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(shelf / ".lock")


def _entries(shelf: Path) -> dict[Path, os.stat_result]:
    found = {}
    for entry in shelf.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process may be evicting it
            if _ENTRY_NAME.fullmatch(entry.name):
                found[entry] = entry.stat()
    return found


def _sound(shelf: Path, key: str, ending: str) -> Iterator[Path]:
    """Damaged entries are removed on the way."""
    for entry in sorted(shelf.glob(f"{key}-*{ending}")):
        with contextlib.suppress(OSError):  # it is being evicted, or the folder is read-only
            if not entry.name.startswith(f"{_stem(key, entry)}."):
                log.info("rebuilding the damaged cache entry %s", entry)
                entry.unlink()
                continue
            with contextlib.suppress(OSError):
                os.utime(entry)
            log.debug("found %s", entry)
            yield entry


def _add(shelf: Path, key: str, suffix: str, build: Callable[[Path], object]) -> Path:
    with tempfile.TemporaryDirectory(prefix=_WORKSHOP, dir=shelf) as workshop:
        built = Path(workshop, f"kernel{suffix}")
        build(built)
        entry = built.replace(shelf / f"{_stem(key, built)}{suffix}")
    log.debug("built %s", entry)
    _make_room(shelf, MOST_BYTES // SHELVES, keep=entry)
    return entry


def _make_room(shelf: Path, most_bytes: int, keep: Path | None = None) -> None:
    """Remove the entries used longest ago until the rest fit, and what killed builds left."""
    total = 0
    for entry, status in sorted(_entries(shelf).items(), key=lambda item: -item[1].st_mtime_ns):
        total += status.st_size
        if total > most_bytes and entry != keep:
            entry.unlink(missing_ok=True)
    for workshop in shelf.glob(f"{_WORKSHOP}*"):
        shutil.rmtree(workshop, ignore_errors=True)


def _folders() -> list[Path]:
    """The folder to write to, and after it the user's, if that can only be read."""
    wanted = os.environ.get("ACCEL_CACHE_DIR") or platformdirs.user_cache_dir("accel")
    path, read_only = Path(os.path.expanduser(wanted)).absolute() / "kernels", []
    if re.search(r"\$\{?(ORIGIN|LIB|PLATFORM)\b", str(path)):
        return [_stand_in(path, "the system's loader would expand a word in its name")]
    try:
        for each in (path.parent, path):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("other users could have written to it")
        if os.statvfs(path).f_flag & getattr(os, "ST_NOEXEC", 0):
            raise PermissionError("its file system does not let code run")
        read_only = [path]
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        return [_stand_in(path, str(error.strerror or error)), *read_only]
    return [path]


@cache
def _stand_in(unusable: Path, reason: str) -> Path:
    path, owner = tempfile.mkdtemp(prefix="accel-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not a forked worker
            shutil.rmtree(path, ignore_errors=True)

    log.warning("cannot keep kernels in %s (%s); using %s for now", unusable, reason, path)
    return Path(path)


def _stem(key: str, entry: Path) -> str:
    return f"{key}-{_digest(entry.read_bytes())[:16]}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
