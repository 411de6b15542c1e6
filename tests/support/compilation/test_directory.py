"""The entries on disk, and their use by several processes."""

import errno
import os
import pickle
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxkern as jk
from jaxkern.support.compilation import directory, jit

X = np.float32([1, 2, 3])
KEY = "a" * 64

# It solves with LAPACK, whose kernels a process that never lowers a program has not initialized.
SCRIPT = """
import jax, numpy as np
import jaxkern
from jaxkern.support.compilation import jit, keys

keys._VERSIONED_PACKAGES.add("__main__")
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))

@jit
def compute_factor(matrix):
    return jax.numpy.linalg.cholesky(2 * matrix)

settings = jax.config.values
for device in jax.devices():
    for size in (1, 2, 3):
        matrix = 2 * np.eye(size, dtype=np.float32)
        with jax.default_device(device):
            uncommitted = compute_factor(matrix)
        for factor in (uncommitted, compute_factor(jax.device_put(matrix, device))):
            np.testing.assert_allclose(factor, matrix)
            assert factor.device == device
assert jax.config.values == settings
print(*sorted({event.split("/")[-1] for event in events}))
"""


def double_value(x):
    return 2 * x


def call_as_new_process():
    np.testing.assert_array_equal(jit(double_value)(X), 2 * X)


def start_script(**variables):
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(jk.__file__).parents[1],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def read_output(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output.strip()


def test_two_processes_fill_the_cache_at_once_and_a_third_only_loads(cache_directory):
    for process in [start_script(), start_script()]:
        read_output(process)
    assert len(list(cache_directory.iterdir())) == 6
    assert read_output(start_script()) == "executable_load_duration"


@pytest.mark.slow
def test_each_device_loads_its_own_entries(cache_directory):
    variables = {"JAX_NUM_CPU_DEVICES": "2"}
    read_output(start_script(**variables))
    assert read_output(start_script(**variables)) == "executable_load_duration"
    assert len(list(cache_directory.iterdir())) == 12


@pytest.mark.slow
def test_executable_from_jax_persistent_cache_is_not_stored(tmp_path):
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    read_output(start_script(**variables, JAXKERN_CACHE_DIR=""))
    for _ in range(2):
        assert "cache_retrieval_time_sec" in read_output(start_script(**variables))


def test_empty_variable_turns_the_cache_off(monkeypatch, events):
    monkeypatch.setenv("JAXKERN_CACHE_DIR", "")
    assert directory.open_directory() is None
    call_as_new_process()
    call_as_new_process()
    assert events == ["compile"] * 2


def test_default_directory_and_entries_are_private(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXKERN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    call_as_new_process()
    path = tmp_path / "user" / "jaxkern"
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, *path.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777], ids=oct)
def test_directory_that_others_can_write_is_refused(mode, cache_directory, events):
    call_as_new_process()
    cache_directory.chmod(mode)
    call_as_new_process()
    jit(double_value)(X[:1])
    assert events == ["compile"] * 3
    assert len(list(cache_directory.iterdir())) == 1


def test_directory_and_entry_of_another_user_are_refused(monkeypatch):
    path, other_user = directory.open_directory(), os.geteuid() + 1
    directory.write_entry(path, KEY, b"payload")
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert directory.open_directory() is None
    assert directory.read_entry(path, KEY) is None


def test_linked_directory_is_checked_at_its_target(cache_directory, tmp_path):
    target = tmp_path / "target"
    target.mkdir(0o700)
    cache_directory.symlink_to(target)
    assert directory.open_directory() == target.resolve()
    target.chmod(0o777)
    assert directory.open_directory() is None


def test_directory_on_windows_must_be_in_the_users_profile(cache_directory, monkeypatch):
    monkeypatch.setattr(directory, "sys", type("MockSys", (), {"platform": "win32"}))
    for root, expected in [(cache_directory.parent, True), (cache_directory / "other", False)]:
        monkeypatch.setenv("HOME", str(root))
        assert (directory.open_directory() is not None) == expected


def flip_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


def replace_with_link(path):
    path.symlink_to(path.rename(path.parent.with_name("elsewhere")))


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o600)


def replace_with_other_entry(path):
    directory.write_entry(path.parent, KEY, directory.read_entry(path.parent, path.stem))
    path.with_stem(KEY).replace(path)


@pytest.mark.parametrize(
    "damage",
    [
        flip_bit,
        replace_with_link,
        replace_with_pipe,
        replace_with_other_entry,
        pytest.param(lambda path: os.truncate(path, 0), id="empty"),
        pytest.param(lambda path: os.truncate(path, 1000), id="truncated"),
        pytest.param(lambda path: path.chmod(0o666), id="writable"),
    ],
)
def test_damaged_entry_is_replaced_and_never_unpickled(damage, cache_directory, events):
    call_as_new_process()
    (path,) = cache_directory.iterdir()
    damage(path)
    assert directory.read_entry(cache_directory, path.stem) is None
    call_as_new_process()
    call_as_new_process()
    assert events == ["compile", "compile", "load"]


def test_entry_that_fails_to_load_is_replaced(cache_directory, events):
    call_as_new_process()
    (path,) = cache_directory.iterdir()
    directory.write_entry(cache_directory, path.stem, pickle.dumps(((b"", 0, 0), None, [])))
    call_as_new_process()
    call_as_new_process()
    assert events == ["compile", "compile", "load"]


def test_read_only_disk_loads_old_entries_and_compiles_new_ones(monkeypatch, events, capfd):
    call_as_new_process()
    open_file = os.open

    def raise_read_only(*_args, **_kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    def open_read_only(path, flags, *args):
        return (raise_read_only if flags & os.O_CREAT else open_file)(path, flags, *args)

    # File modes would not stop the root user.
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_read_only)
        patch.setattr(os, "utime", raise_read_only)
        patch.setattr(os, "mkdir", raise_read_only)
        call_as_new_process()
        assert [int(jit(double_value)(1)) for _ in range(2)] == [2, 2]
    assert events == ["compile", "load", "compile", "compile"]
    assert capfd.readouterr() == ("", "")


def test_directory_that_cannot_be_created_turns_the_cache_off(source_file, monkeypatch):
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(source_file / "cache"))
    assert directory.open_directory() is None
    call_as_new_process()


def test_failed_write_keeps_the_previous_entry_and_no_partial_file(monkeypatch):
    path, observed = directory.open_directory(), []
    directory.write_entry(path, KEY, b"old")

    def raise_disk_full(*_args):
        observed.append(directory.read_entry(path, KEY))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", raise_disk_full)
    directory.write_entry(path, KEY, b"new")
    assert [*observed, directory.read_entry(path, KEY)] == [b"old", b"old"]
    assert len(list(path.iterdir())) == 1


def test_size_limit_evicts_least_recently_used_entries_only(monkeypatch):
    monkeypatch.setattr(directory, "MAX_BYTES", 16 * 3500)
    path, keys = directory.open_directory(), [f"a{index:063}" for index in range(5)]
    for name in ("a_users_file", f"{KEY}.jaxkern.abandoned"):
        (path / name).write_bytes(bytes(1000))
        os.utime(path / name, (0, 0))
    for write_time, key in enumerate(keys[:3], 1):
        directory.write_entry(path, key, bytes(1000))
        os.utime(path / f"{key}.jaxkern", (write_time, write_time))
    assert directory.read_entry(path, keys[0])
    directory.write_entry(path, keys[3], bytes(1000))
    directory.write_entry(path, keys[4], bytes(4000))
    assert {file.stem for file in path.iterdir()} == {keys[0], keys[2], keys[3], "a_users_file"}


def test_size_limit_bounds_the_whole_directory(monkeypatch, rng):
    monkeypatch.setattr(directory, "MAX_BYTES", 50_000)
    path = directory.open_directory()
    for _ in range(200):
        directory.write_entry(path, rng.bytes(32).hex(), bytes(1000))
    assert 25_000 < sum(file.stat().st_size for file in path.iterdir()) <= 50_000
