import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxkern as jk

X, Y = np.array([[0.0, 0], [0, 1], [2, 0], [2, 1], [3, 0.5]]), np.array([0, 0, 1, 1, 1])


@pytest.mark.parametrize("is_pure", [False, True])
def test_decision_boundary_of_linear_svm_draws_boundary_margins_and_support(is_pure):
    kernel = jk.kernels.Linear()
    model = (
        jk.models.fit_svc(kernel, X, Y, np.inf)
        if is_pure
        else jk.SVC(kernel=kernel, C=np.inf).fit(X, Y)
    )
    axes = jk.plot.decision_boundary(model, X[1:], Y[1:], axes=Figure().subplots(), resolution=32)
    _, _, boundary, margins, support = axes.collections
    for path, position in zip(
        [*boundary.get_paths(), *margins.get_paths()], [1, 0, 2], strict=True
    ):
        np.testing.assert_allclose(path.vertices[:, 0], position, atol=1e-2)
    assert set(support.get_offsets()[:, 0]) == {0, 2}


def test_decision_boundary_with_three_features_raises():
    with pytest.raises(ValueError, match=r"shape \(n, 2\)"):
        jk.plot.decision_boundary(None, np.zeros((4, 3)))
