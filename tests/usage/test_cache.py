import errno
import os
import time
from functools import partial

import pytest
import torch

from accel_backend.errors import BuildError
from accel_backend.runtime import cache
from tests.harness import check
from tests.usage.processes import exit_codes

pytestmark = pytest.mark.usefixtures("empty_cache")


def fetch(name, content=b"sound"):
    return cache.fetch([name], ".so", lambda path: path.write_bytes(content))


def run(fn):
    check(fn, (torch.randn(4, 50),), target="cpu")


def test_an_entry_is_built_once_and_follows_its_ingredients():
    assert fetch("a", b"first") == fetch("a", b"second") != fetch("b", b"first")
    assert fetch("a").read_bytes() == b"first"


@pytest.mark.parametrize("damaged", [b"", b"sou", b"SOUND"])
def test_a_damaged_entry_is_rebuilt(damaged):
    fetch("a").write_bytes(damaged)
    assert fetch("a").read_bytes() == b"sound"


def test_a_truncated_or_swapped_kernel_is_never_loaded(new_function):
    first, second = new_function(), new_function()
    assert exit_codes(partial(run, first), partial(run, second)) == [0, 0]
    one, other = sorted(cache.entries())
    one.write_bytes(other.read_bytes())
    os.truncate(other, other.stat().st_size // 2)
    assert exit_codes(partial(run, first), partial(run, second)) == [0, 0]


def test_processes_that_start_together_build_a_kernel_once(use_compiler, new_function, tmp_path):
    use_compiler(f'case "$*" in *-shared*) echo built >> "{tmp_path}/builds";; esac')
    assert exit_codes(*[partial(run, new_function())] * 3) == [0, 0, 0]
    assert (tmp_path / "builds").read_text() == "built\n"


def test_another_compiler_gets_other_entries(use_compiler, new_function):
    job = partial(run, new_function())
    assert exit_codes(job) == [0]
    use_compiler('case "$*" in *--version*) echo another;; esac')
    assert exit_codes(job) == [0]
    assert len(cache.entries()) == 2


def test_a_killed_build_leaves_no_lock_and_no_entry():
    def killed(path):
        path.write_bytes(b"sou")
        os._exit(9)

    assert exit_codes(lambda: cache.fetch(["a"], ".so", killed)) == [9]
    entry = fetch("a")
    assert entry.read_bytes() == b"sound"
    assert not [path for path in entry.parent.iterdir() if path.is_dir()]


def test_a_folder_name_may_hold_anything(tmp_path, monkeypatch, new_function):
    folder = tmp_path / """two words, 'quotes' "too", $HOME `x` [a]*é;"""
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(folder))
    run(new_function())
    assert [entry for entry in cache.entries() if folder in entry.parents]


@pytest.mark.parametrize("fault", ["a file", "under a file", "writable by others"])
def test_an_unusable_folder_gives_way_to_a_private_one(fault, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    (tmp_path / "open/kernels").mkdir(parents=True)
    (tmp_path / "open/kernels").chmod(0o777)
    name = {"a file": "file", "under a file": "file/cache", "writable by others": "open"}[fault]
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path / name))
    assert tmp_path not in fetch("a").parents
    assert fetch("a", b"second").read_bytes() == b"sound"
    assert cache.folder().stat().st_mode & 0o077 == 0
    assert caplog.text.count("cannot keep kernels in") == 1


@pytest.mark.parametrize("name", ["file", "$ORIGIN"])
def test_kernels_still_run_without_a_usable_folder(name, tmp_path, monkeypatch, new_function):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path / name))
    run(new_function())


def test_a_folder_of_another_user_is_not_trusted(empty_cache, monkeypatch):
    theirs = fetch("a", b"theirs")
    monkeypatch.setattr(os, "geteuid", lambda: theirs.stat().st_uid + 1)
    assert fetch("a").read_bytes() == b"sound"


def test_the_cache_is_private_whatever_the_umask(empty_cache):
    umask = os.umask(0)
    try:
        entry = fetch("a")
    finally:
        os.umask(umask)
    for folder in (empty_cache, cache.folder(), entry.parent):
        assert folder.stat().st_mode & 0o077 == 0


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "SHELVES", 4)
    monkeypatch.setattr(cache, "MOST_BYTES", 1000)
    for number in range(50):
        assert fetch(str(number), bytes(100)).exists()
        assert sum(status.st_size for status in cache.entries().values()) <= 1000


def test_the_entry_used_longest_ago_goes_first(monkeypatch):
    monkeypatch.setattr(cache, "SHELVES", 1)
    monkeypatch.setattr(cache, "MOST_BYTES", 10)
    used, unused = fetch("a"), fetch("b")
    for age, entry in ((200, used), (100, unused)):
        os.utime(entry, (time.time() - age,) * 2)
    fetch("a")
    assert {fetch("c"), used} == set(cache.entries())


def test_a_full_disk_is_a_failed_build():
    def build(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(BuildError, match="No space left"):
        cache.fetch(["a"], ".so", build)
