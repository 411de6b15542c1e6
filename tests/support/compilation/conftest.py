import jax
import pytest

from jaxkern.support import memory_maps
from jaxkern.support.compilation import keys, source


@pytest.fixture
def source_file(tmp_path):
    """The only source file of the package, as far as the cache knows."""
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "module.py").write_text("SCALE = 1")
    return tmp_path / "source" / "module.py"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, source_file, monkeypatch):
    """An empty cache, which treats the tests as part of the package."""
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(keys, "_VERSIONED_PACKAGES", {*keys._VERSIONED_PACKAGES, "tests"})
    monkeypatch.setattr(source, "snapshot", source.SourceSnapshot(source_file.parent))
    return tmp_path / "cache"


@pytest.fixture
def events(compilations):
    """A "compile" or a "load" for each executable that the test creates."""
    kinds = {memory_maps.COMPILATION_EVENT: "compile", memory_maps.LOAD_EVENT: "load"}
    recorded = []

    def record_event(event, _seconds, **_details):
        if event in kinds:
            recorded.append(kinds[event])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield recorded
    jax.monitoring.unregister_event_duration_listener(record_event)
