import pytest

from jaxkern.support import cgroups, threads


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    """Returns a function that puts the process in group /job/step of a mock hierarchy."""

    def create_hierarchy(version, contents, mount_root="/"):
        mount = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,memory,cpu"
        contents = {f"mount/{name}": text for name, text in contents.items()} | {
            "cgroup": "0::/job/step" if version == 2 else "4:memory,cpu:/job/step\n3:pids:/other",
            "mountinfo": f"40 36 0:36 {mount_root} {tmp_path}/mount rw shared:9 - {mount}",
        }
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)
        threads._count_permitted_cores.cache_clear()

    yield create_hierarchy
    threads._count_permitted_cores.cache_clear()
