import copy
import pickle
import pickletools

import jax
import joblib
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.storage import encoding
from tests.model_files import REFERENCE_DIRECTORY, compute_output, create_pickle_recipes

pytestmark = pytest.mark.usefixtures("quick_module", "stated_precision")

# Released pickles name these functions, so they can be neither moved nor renamed.
FIXED_GLOBALS = {
    "jaxkern.storage.pickles allocate_object",
    "jaxkern.storage.pickles restore_object",
    "jaxkern.storage.registry resolve_tag",
    "jaxkern.support.pickling restore_array",
}


def load_reference_pickle(name):
    return jk.load(REFERENCE_DIRECTORY / "pickles" / name, allow_pickle=True)


def flatten_stored_state(value):
    """Return the tags and values of a model as nested containers, which NumPy can compare."""
    description, arrays = encoding.encode_model(value)

    def expand_node(node):
        if not isinstance(node, tuple):
            return node
        tag, contents = node
        if isinstance(contents, int):
            return tag, arrays[contents]
        return tag, {name: expand_node(item) for name, item in contents.items()}

    return expand_node(description)


def list_jaxkern_globals(value):
    operations = pickletools.genops(pickle.dumps(value, protocol=3))
    names = {argument for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    return {name for name in names if name.startswith("jaxkern")}


@pytest.mark.parametrize(
    "name", ["user_defined.pkl", "user_defined.joblib", "protocol_0.pkl", "model_files.joblib"]
)
def test_load_released_pickle_reproduces_output_and_round_trips(name):
    cases = load_reference_pickle(name)
    assert len(cases) >= 2
    for key, case in cases.items():
        actual = compute_output(case["model"], case["x"])
        np.testing.assert_allclose(actual, case["answer"], rtol=1e-3, atol=1e-3, err_msg=key)
        restored = pickle.loads(pickle.dumps(case["model"]))
        assert type(restored) is type(case["model"])
        np.testing.assert_array_equal(compute_output(restored, case["x"]), actual, err_msg=key)


@pytest.mark.slow
def test_pickle_of_new_model_with_user_code_matches_released_output():
    recipes, x = create_pickle_recipes()
    for name, case in load_reference_pickle("user_defined.pkl").items():
        actual = compute_output(pickle.loads(pickle.dumps(recipes[name]())), x)
        np.testing.assert_allclose(actual, case["answer"], rtol=1e-3, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("name", ["models.npz", "models.joblib"])
def test_load_version_2_file_equals_migrated_version_1_files(name):
    models = jk.load(REFERENCE_DIRECTORY / "version_2" / name, allow_pickle=True)
    assert len(models) > 30
    for key, actual in models.items():
        expected = jk.load(REFERENCE_DIRECTORY / f"{key}.npz")["model"]
        np.testing.assert_equal(flatten_stored_state(actual), flatten_stored_state(expected), key)


def test_load_released_pickle_restores_result_attributes():
    results = load_reference_pickle("results.pkl")["results"]
    for result, attributes in results:
        for name, expected in attributes.items():
            jax.tree.map(np.testing.assert_array_equal, getattr(result, name), expected)
    assert [bool(result.record.converged) for result, _ in results[:2]] == [True, False]


def test_load_released_pickle_converts_flags_to_status():
    results = load_reference_pickle("results.pkl")["unconverged"]
    assert {name: result.record.get_worst_status().name for name, result in results.items()} == {
        "cg_max_iter": "MAX_ITER_REACHED",
        "cg_indefinite": "INDEFINITE",
        "cg_rounding": "ROUNDING_LIMITED",
        "qp_max_iter": "MAX_ITER_REACHED",
        "qp_rounding": "ROUNDING_LIMITED",
        "svm_max_iter": "MAX_ITER_REACHED",
        "svm_rounding": "ROUNDING_LIMITED",
        "ridge_rounding": "ROUNDING_LIMITED",
    }


def test_load_released_pickle_without_x64_preserves_float64():
    kernel = load_reference_pickle("results.pkl")["float64_kernel"]
    assert np.asarray(kernel.feature_map.scales).tolist() == [1.7e9 + 0.1]


def test_pickle_of_any_reference_model_names_only_fixed_globals():
    paths = [*REFERENCE_DIRECTORY.glob("*.npz"), *REFERENCE_DIRECTORY.glob("pickles/*.pkl")]
    models = [jk.load(path, allow_pickle=True) for path in paths]
    assert list_jaxkern_globals(models) == FIXED_GLOBALS


@pytest.mark.parametrize("compress", [0, 3, "gzip", "bz2", "xz", "lzma"])
def test_load_current_joblib_file_succeeds(compress, tmp_path):
    kernel = 2 * jk.kernels.RBF(np.array([1.0, 2.0]))
    joblib.dump(kernel, tmp_path / "m", compress=compress)
    assert jk.load(tmp_path / "m", allow_pickle=True) == kernel


def test_unpickle_estimator_with_reference_cycle_preserves_it():
    model = jk.SVC()
    model.parent = model
    for restored in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert restored.parent is restored is not model


class KernelWithOwnState(jk.kernels.RBF):
    def __setstate__(self, state):
        vars(self).update(state)


def test_unpickle_subclass_with_own_setstate_receives_only_its_fields():
    assert list(vars(pickle.loads(pickle.dumps(KernelWithOwnState(2.0))))) == ["gamma"]


def test_unpickle_newer_version_raises():
    data = pickle.dumps(jk.kernels.RBF(), protocol=0)
    assert data.count(b"\nI2\n") == 1
    with pytest.raises(ValueError, match="Upgrade jaxkern"):
        pickle.loads(data.replace(b"\nI2\n", b"\nI3\n"))


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "as a pickle"), (b"cjaxkern.removed\nInternal\n.", "jaxkern.removed.Internal")],
)
def test_load_invalid_pickle_raises(data, message, tmp_path):
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        jk.load(tmp_path / "m", allow_pickle=True)


def test_load_public_class_from_former_module_resolves_by_name(tmp_path):
    (tmp_path / "m").write_bytes(b"cjaxkern.removed\nDistanceKernel\n.")
    assert jk.load(tmp_path / "m", allow_pickle=True) is jk.kernels.DistanceKernel
