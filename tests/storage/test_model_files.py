import collections
import functools
import io
import json
import os
import pickle
import zipfile

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.model_selection import LeaveOneOut, PredefinedSplit, RepeatedStratifiedKFold
from sklearn.utils import Bunch

import jaxkern as jk
from tests.model_files import REFERENCE_DIRECTORY, compute_output

pytestmark = pytest.mark.usefixtures("quick_module", "stated_precision")


@pytest.mark.parametrize(
    "path", sorted(REFERENCE_DIRECTORY.glob("*.npz")), ids=lambda path: path.stem
)
def test_load_released_file_reproduces_output_and_round_trips(path, tmp_path):
    saved = jk.load(path)
    actual = compute_output(saved["model"], saved["x"])
    np.testing.assert_allclose(actual, saved["answer"], rtol=1e-3, atol=1e-3)
    jk.save(saved["model"], tmp_path / "loaded")
    np.testing.assert_array_equal(compute_output(jk.load(tmp_path / "loaded"), saved["x"]), actual)


def test_round_trip_preserves_float64_column_names_and_string_labels(tmp_path, rng):
    frame = pd.DataFrame(1e9 + rng.random((24, 2)), columns=["a", "b"])
    labels = pd.Series(["ash", "éa"] * 12)
    model = jk.SVC(gamma=9).fit(frame, labels)
    with jax.enable_x64():
        pure = jk.models.fit_kernel_ridge(jk.kernels.RBF(), frame, rng.random(24))
    jk.save([model, pure], tmp_path / "m.npz")
    loaded, loaded_pure = jk.load(tmp_path / "m.npz")
    np.testing.assert_array_equal(loaded.decision_function(frame), model.decision_function(frame))
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))
    assert loaded.get_params() == model.get_params()
    assert list(loaded.feature_names_in_) == ["a", "b"]
    with jax.enable_x64():
        np.testing.assert_array_equal(loaded_pure.predict(frame), pure.predict(frame))
    assert json.loads(np.load(tmp_path / "m.npz")["manifest"].tobytes())["version"] == 2


@pytest.mark.parametrize("bit_generator", [np.random.MT19937, np.random.PCG64, np.random.Philox])
def test_round_trip_preserves_random_state(bit_generator, tmp_path):
    generator = np.random.RandomState(bit_generator(0))
    generator.normal()
    jk.save(jk.Nystroem(random_state=generator), tmp_path / "m.npz")
    assert (
        jk.load(tmp_path / "m.npz").random_state.normal(size=3) == generator.normal(size=3)
    ).all()


@pytest.mark.parametrize(
    "splitter",
    [RepeatedStratifiedKFold(random_state=0), LeaveOneOut(), PredefinedSplit([0, 1] * 6)],
)
def test_round_trip_preserves_splitter_and_class_weights(splitter, tmp_path):
    weights, y = collections.Counter("aab"), np.arange(12) % 2
    jk.save(jk.SVMSearchCV(jk.SVC(class_weight=weights), {}, cv=splitter), tmp_path / "m.npz")
    loaded = jk.load(tmp_path / "m.npz")
    np.testing.assert_equal(list(loaded.cv.split(y, y)), list(splitter.split(y, y)))
    assert loaded.estimator.class_weight == weights


@pytest.mark.parametrize(
    "value",
    [
        pd.Series([0.2, 0.8], index=pd.Index(["age", "income"], name="feature"), name="mean"),
        pd.Series([1, None], dtype="Int64"),
        pd.Series(pd.Categorical(["b", "a"], ["c", "b", "a"], ordered=True), index=[5, 3]),
        pd.Series([1, 2], pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["x", "y"])),
        pd.Series([1, 2], pd.date_range("2020", periods=2)),
        pd.Index([3, 1], name="id"),
    ],
)
def test_round_trip_preserves_pandas_object(value, tmp_path):
    jk.save(value, tmp_path / "m.npz")
    loaded = jk.load(tmp_path / "m.npz")
    if isinstance(value, pd.Series):
        pd.testing.assert_series_equal(loaded, value, check_index_type=True, check_exact=True)
    else:
        pd.testing.assert_index_equal(loaded, value, exact=True)


@pytest.mark.parametrize(
    "value",
    [
        range(1, 9, 2),
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        Bunch(a=1),
        np.ma.masked_equal([1, -9], -9),
        np.array(["ash", "elm"], "T"),
        sparse.csc_array(np.eye(2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_round_trip_preserves_container_type_and_attributes(value, tmp_path):
    jk.save(value, tmp_path / "m.npz")
    assert repr(jk.load(tmp_path / "m.npz")) == repr(value)
    assert type(jk.load(tmp_path / "m.npz")) is type(value)


@pytest.mark.parametrize(
    "value",
    [
        pd.DataFrame({"a": [1]}),
        pd.Series(pd.date_range("2020", periods=2, tz="UTC")),
        collections.defaultdict(lambda: 1),
        type("Settings", (dict,), {})(),
        np.eye(2).view(np.matrix),
        np.dtype([("a", "f4")]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_save_lossy_value_raises(value, tmp_path):
    with pytest.raises(ValueError, match=r"Cannot save model\.0"):
        jk.save([value], tmp_path / "m.npz")


def test_load_file_rewritten_by_numpy_succeeds(tmp_path):
    np.savez(tmp_path / "m.npz", **np.load(REFERENCE_DIRECTORY / "ridge.npz"))
    jax.tree.map(
        np.testing.assert_array_equal,
        *map(jk.load, [tmp_path / "m.npz", REFERENCE_DIRECTORY / "ridge.npz"]),
    )


@pytest.mark.parametrize(
    ("create_path", "message"), [(os.mkdir, "a directory"), (os.mkfifo, "a pipe")]
)
def test_save_over_special_file_raises(create_path, message, tmp_path):
    create_path(tmp_path / "m")
    for save in (functools.partial(jk.save, 1), jk.GramOperator(jk.kernels.RBF(), [[0.0]]).save):
        with pytest.raises(OSError, match=message):
            save(tmp_path / "m")


class RBF(jk.kernels.RBF):
    pass


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (jk.SVC(kernel=lambda x, y: x @ y.T), "model.kernel, which is the function <lambda>"),
        (jk.kernels.RBF() + jk.kernels.Custom(np.dot), "function dot"),
        (RBF(), "only jaxkern's own classes"),
        ([jax.random.key(0)], "is not supported"),
    ],
)
def test_save_user_code_raises_and_keeps_existing_file(model, message, tmp_path):
    (tmp_path / "m.npz").write_text("old")
    with pytest.raises(ValueError, match=message):
        jk.save(model, tmp_path / "m.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_save_failed_write_keeps_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left")

    (tmp_path / "m.npz").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        jk.save(jk.kernels.RBF(), tmp_path / "m.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def write_model_file(path, model, version=2, shape=(0,), dtype="<f8"):
    text = json.dumps({"format": "jaxkern", "version": version, "model": model}).encode()
    manifest, header = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array(manifest, np.frombuffer(text, np.uint8), (2, 0))
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_2_0(header, fields)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.npy", manifest.getvalue())
        archive.writestr("0.npy", header.getvalue())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "not a jaxkern model file"),
        (lambda path: np.savez(path, x=[1]), "no manifest"),
        (lambda path: write_model_file(path, None, version=3), "Upgrade jaxkern"),
        (
            lambda path: write_model_file(path, ["array", 0], shape=(2**50,)),
            r"expected \d+ bytes, got 0",
        ),
        (lambda path: write_model_file(path, ["array", 0], dtype="|O"), "unsupported dtype=object"),
        (lambda path: write_model_file(path, ["Popen", {}]), "'Popen' is unknown"),
        (
            lambda path: write_model_file(path, ["RBF", {"beta": 1}]),
            r"unexpected fields \['beta'\]",
        ),
        (lambda path: write_model_file(path, ["Sum", {}]), "Sum lacks the fields"),
        (lambda path: write_model_file(path, ["SVC", {"support_": None}]), "SVC lacks the fields"),
        (lambda path: path.write_bytes(pickle.dumps(jk.kernels.RBF())), "allow_pickle=True"),
    ],
)
def test_load_invalid_file_raises(write, message, tmp_path):
    write(tmp_path / "m.npz")
    with pytest.raises(ValueError, match=message):
        jk.load(tmp_path / "m.npz")


@given(st.floats(0, 0.999), st.booleans())
def test_load_corrupt_file_raises_or_returns_original(tmp_path_factory, fraction, is_truncated):
    data = bytearray((REFERENCE_DIRECTORY / "ridge.npz").read_bytes())
    path = tmp_path_factory.mktemp("m") / "m"
    index = int(fraction * len(data))
    data[index] ^= 0x55
    path.write_bytes(data[:index] if is_truncated else data)
    try:
        loaded = jk.load(path)
    except ValueError:
        return
    assert not is_truncated
    jax.tree.map(np.testing.assert_array_equal, loaded, jk.load(REFERENCE_DIRECTORY / "ridge.npz"))


def test_round_trip_preserves_attribute_set_by_user(tmp_path):
    model = jk.load(REFERENCE_DIRECTORY / "SVR.npz")["model"]
    model.description = "baseline"
    jk.save(model, tmp_path / "m.npz")
    assert jk.load(tmp_path / "m.npz", allow_pickle=True).description == "baseline"


def test_save_estimator_without_required_attribute_raises(tmp_path):
    model = jk.load(REFERENCE_DIRECTORY / "SVR.npz")["model"]
    del model.intercept_
    with pytest.raises(ValueError, match=r"Cannot save model.0: SVR lacks .*'intercept_'"):
        jk.save([model], tmp_path / "m.npz")
