"""The atomic writer, through both public functions that use it."""

import errno
import fcntl
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxkern as jk
from jaxkern.support import atomic_write

pytestmark = pytest.mark.usefixtures("quick_module")

MATRIX = np.float32([[1, 2], [2, 4]])


def save_gram(path):
    jk.GramOperator(jk.kernels.Linear(), [[1.0], [2.0]]).save(path)


@pytest.fixture(params=["K.save", "jk.save"])
def save_and_check(request):
    def save_matrix(path):
        if request.param == "K.save":
            save_gram(path)
            np.testing.assert_array_equal(np.load(path), MATRIX)
        else:
            jk.save(MATRIX, path)
            np.testing.assert_array_equal(jk.load(path), MATRIX)

    return save_matrix


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_save_through_symlink_preserves_link_and_mode(mode, save_and_check, tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch()
    target.chmod(mode)
    link.symlink_to(target)
    save_and_check(link)
    assert link.is_symlink()
    assert get_mode(target) == mode
    assert set(tmp_path.iterdir()) == {target, link}


def test_save_new_file_has_default_mode(save_and_check, tmp_path):
    (tmp_path / "reference").touch()
    save_and_check(tmp_path / "new")
    assert get_mode(tmp_path / "new") == get_mode(tmp_path / "reference")


def test_write_atomically_over_private_file_keeps_partial_file_private(tmp_path):
    (tmp_path / "private").touch(0o600)
    with atomic_write.write_atomically(tmp_path / "private"):
        assert [get_mode(path) for path in tmp_path.glob("*.partial")] == [0o600]


@pytest.mark.parametrize("name", ["k" * 200, "k" * 240, "k" * 255, "\U0001d55c" * 63], ids=len)
def test_save_with_long_name_succeeds(name, save_and_check, tmp_path):
    save_and_check(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_write_atomically_long_names_with_common_prefix_do_not_collide(tmp_path):
    first, second = (tmp_path / ("k" * 240 + suffix) for suffix in "ab")
    with atomic_write.write_atomically(first) as file:
        file.write(b"first")
        save_gram(second)
    assert first.read_bytes() == b"first"


def test_gram_save_with_concurrent_writer_raises_and_preserves_first_write(tmp_path):
    path, link = tmp_path / "K.npy", tmp_path / "link"
    link.symlink_to(path)
    with atomic_write.write_atomically(path, fingerprint="0" * 16) as file:
        file.write(b"first")
        for name in (path, link):
            with pytest.raises(BlockingIOError, match="is writing this file"):
                save_gram(name)
    assert path.read_bytes() == b"first"


def test_model_save_with_concurrent_writer_waits_for_lock(tmp_path, monkeypatch):
    path, is_blocked, flock = tmp_path / "model.npz", threading.Event(), fcntl.flock

    def report_blocking(file, operation):
        try:
            flock(file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            is_blocked.set()
            flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", report_blocking)
    with ThreadPoolExecutor(1) as pool, atomic_write.write_atomically(path) as file:
        future = pool.submit(jk.save, "second", path)
        assert is_blocked.wait(timeout=60)
        file.write(b"first")
    future.result()
    assert jk.load(path) == "second"
    assert list(tmp_path.iterdir()) == [path]


def test_save_without_lock_support_succeeds(save_and_check, tmp_path, monkeypatch):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    save_and_check(tmp_path / "file")
