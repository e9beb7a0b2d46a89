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
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import filelock
import platformdirs

log = logging.getLogger(__name__)

MOST_BYTES = 1 << 30
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}\.\w+")


def fetch(ingredients: Iterable[str], suffix: str, build: Callable[[Path], object]) -> Path:
    """The entry for these ingredients. If there is no sound one, `build` writes it to a path."""
    key = _digest("\0".join(ingredients).encode())[:32]
    shelf = folder() / key[:2]
    shelf.mkdir(mode=0o700, exist_ok=True)
    with filelock.FileLock(shelf / ".lock"):
        for entry in shelf.glob(f"{key}-*{suffix}"):
            with contextlib.suppress(FileNotFoundError):  # another process may be evicting it
                if entry.stem == _stem(key, entry):
                    os.utime(entry)
                    return entry
                log.info("rebuilding the damaged cache entry %s", entry)
                entry.unlink()
        with tempfile.TemporaryDirectory(dir=shelf) as workshop:
            built = Path(workshop, f"kernel{suffix}")
            build(built)
            entry = built.replace(shelf / f"{_stem(key, built)}{suffix}")
    if key.startswith("0"):  # one build in sixteen: listing the cache costs more than a small build
        evict(MOST_BYTES, keep=entry)
    return entry


def folder() -> Path:
    wanted = os.environ.get("ACCEL_CACHE_DIR") or platformdirs.user_cache_dir("accel")
    return _usable(Path(wanted).expanduser().absolute() / "kernels")


def entries() -> dict[Path, os.stat_result]:
    found = {}
    for entry in folder().glob("??/*"):
        with contextlib.suppress(FileNotFoundError):
            if _ENTRY_NAME.fullmatch(entry.name):
                found[entry] = entry.stat()
    return found


def evict(most_bytes: int, keep: Path | None = None) -> None:
    """Remove the entries used longest ago, until the rest fit."""
    total = 0
    for entry, status in sorted(entries().items(), key=lambda item: -item[1].st_mtime):
        total += status.st_size
        if total > most_bytes and entry != keep:
            entry.unlink(missing_ok=True)


def _usable(path: Path) -> Path:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("other users could have written to it")
        if os.statvfs(path).f_flag & getattr(os, "ST_NOEXEC", 0):
            raise PermissionError("its file system does not let code run")
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        return _stand_in(path, str(error.strerror or error))
    return path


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
