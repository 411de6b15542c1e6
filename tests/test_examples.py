"""The examples and the code in the docs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist
from skimage import data, feature, measure

from examples import (
    boundaries,
    coins,
    curves,
    denoising,
    faces,
    feature_scales,
    parts,
    pedestrians,
    quickstart,
    regions,
    template,
    textures,
    trees_of_pixels,
)

pytestmark = pytest.mark.usefixtures("quick_module", "stated_precision")

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


def run_example(name, *arguments, **environment):
    command_line = [sys.executable, "-m", f"examples.{name}", *arguments]
    return subprocess.run(
        command_line, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def test_quickstart_with_user_file_matches_scikit_learn(tmp_path, rng):
    np.save(tmp_path / "my images.npy", rng.integers(0, 256, (300, 5, 4), np.uint8))
    np.save(tmp_path / "labels.npy", rng.choice(["cat", "dog"], 300))
    output = run_example("quickstart", tmp_path / "my images.npy", tmp_path / "labels.npy").stdout
    jaxkern_accuracy, sklearn_accuracy = re.findall(r"accuracy (\S+)", output)
    assert jaxkern_accuracy == sklearn_accuracy
    assert "300 points with 20 features" in output
    errors = re.findall(r"error (\S+)", output)
    assert len(errors) == 4
    assert max(map(float, errors)) < 2e-5


@pytest.mark.slow
def test_quickstart_with_invalid_file_reports_cause(tmp_path):
    np.save(tmp_path / "x.npy", [[1.0], [np.nan]])
    result = run_example("quickstart", tmp_path / "x.npy")
    assert result.returncode == 1
    assert result.stderr.strip().endswith("x contains NaN or infinity, first in row 1.")


def test_quickstart_default_data_has_expected_shape_and_variance():
    patches = quickstart.extract_sample_patches()
    assert patches.shape == (27200, 48)
    assert 0.2 < patches.std() < 0.5


@pytest.mark.slow
def test_fashion_mnist_on_synthetic_data_succeeds(tmp_path, rng):
    np.savez(tmp_path / "fashion_mnist", x_train=rng.integers(0, 256, (200, 28, 28), np.uint8))
    result = run_example("fashion_mnist", JAXKERN_DATA=str(tmp_path))
    assert result.returncode == 0
    assert "for 200 images" in result.stdout


@pytest.mark.slow
def test_boundaries_with_output_path_writes_png(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["boundaries.py", str(tmp_path / "figure.png")])
    boundaries.main()
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_denoising_kernel_pca_has_lower_error_than_linear_pca(capsys):
    denoising.draw_figure()
    _, noisy, linear, kernel = map(float, re.findall(r"error (\S+)", capsys.readouterr().out))
    assert kernel < linear < noisy / 2


def test_curves_with_outliers_only_ransac_fits_parabola(capsys):
    curves.draw_figure(["kpca", "rs*"])
    plain, robust = map(float, re.findall(r"error (\S+)", capsys.readouterr().out))
    assert robust < 0.05 < 0.2 < plain


@pytest.mark.slow
def test_coins_fits_near_circular_ellipse_to_each_coin(capsys):
    coins.draw_figure()
    axes = np.array(re.findall(r"axes \[(\S+) +(\S+?) *\]", capsys.readouterr().out), float)
    assert len(axes) == 24
    assert ((axes[:, 1] > 15) & (axes[:, 0] < 1.25 * axes[:, 1])).all()


def test_template_locates_inserted_shape(capsys):
    template.draw_figure()
    expected, actual, *_ = map(json.loads, re.findall(r"\[.*\]", capsys.readouterr().out))
    np.testing.assert_allclose(actual, expected, atol=2)


@pytest.mark.slow
def test_pedestrians_on_separable_data_reaches_unit_auc(tmp_path, monkeypatch, capsys, rng):
    y = np.arange(24) % 2 * 2 - 1
    x = rng.integers(0, 40, (24, 12, 8), np.uint8)
    x[y > 0, :, 4:] += 100
    np.savez(tmp_path / "inria_person_crops", x_train=x, y_train=y, x_test=x, y_test=y)
    monkeypatch.setenv("JAXKERN_DATA", str(tmp_path))
    monkeypatch.delitem(pedestrians.GRIDS, "oriented")
    pedestrians.draw_figure()
    assert re.findall(r"AUC (\S+)", capsys.readouterr().out) == ["1.000"]


@pytest.mark.slow
def test_regions_with_more_trees_increases_accuracy(capsys):
    regions.draw_figure()
    scores = np.float64(re.findall(r"accuracy (\S+)", capsys.readouterr().out)).reshape(3, -1)
    assert (scores[:, -1] > scores[:, 0]).all()


def test_trees_of_pixels_classifies_digits(capsys):
    trees_of_pixels.draw_figure()
    assert float(re.findall(r"accuracy (\S+)", capsys.readouterr().out)[0]) > 0.9


@pytest.mark.slow
def test_parts_with_occlusion_detects_all_coins(capsys):
    boxes = parts.draw_figure(n_trees=32, mining_rounds=1).axes[0].patches
    assert int(capsys.readouterr().out.split()[0]) in (18, 19)
    outlines = measure.label(ndimage.binary_fill_holes(feature.canny(data.coins(), sigma=3)))
    centroids = [part.centroid for part in measure.regionprops(outlines) if part.area > 500]
    centers = [(x, y - parts.TOP_ROW) for y, x in centroids if y > parts.TOP_ROW]
    assert len(centers) == 18
    assert cdist(centers, [box.get_center() for box in boxes]).min(1).max() < 9


@pytest.mark.slow
def test_textures_classifies_pixels_and_tiles(capsys):
    textures.draw_figure(n_pixels=20_000, n_context_trees=8)
    pixels, tiles = map(float, re.findall(r"accuracy (\S+)", capsys.readouterr().out))
    assert pixels > 0.72
    assert tiles > 0.9


@pytest.mark.slow
def test_faces_on_separable_data_reaches_high_auc(tmp_path, monkeypatch, capsys, rng):
    y = np.arange(60) % 2 * 2 - 1
    x = np.uint8(rng.integers(0, 100, (60, 3, 3)) + 100 * np.eye(3) * (y > 0)[:, None, None])
    np.savez(tmp_path / "cbcl_faces", x_train=x, y_train=y, x_test=x, y_test=y)
    monkeypatch.setenv("JAXKERN_DATA", str(tmp_path))
    faces.draw_figure()
    areas = re.findall(r"AUC (\S+)", capsys.readouterr().out)
    assert [float(area) > 0.95 for area in areas] == [True] * 3


@pytest.mark.slow
def test_feature_scales_selects_informative_features(capsys):
    feature_scales.main()
    initial_score, final_score, _, *scales = map(
        float, re.findall(r"\d+\.\d+", capsys.readouterr().out)
    )
    assert final_score > initial_score + 0.05
    assert min(scales[:2]) > 3 * max(scales[2:])


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem == "vision"))
        for page in sorted(PAGES)
    ],
)
def test_documentation_code_runs_without_error(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "docs"}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, namespace)
    assert "jk" in namespace


def test_examples_import_no_module_of_the_checkout():
    pattern = re.compile(
        r"^\s*(?:from|import) (?:\.|(?:bench|docs|examples|tests)\b)", re.MULTILINE
    )
    assert [
        path.name for path in ROOT.glob("examples/*.py") if pattern.search(path.read_text())
    ] == []


def test_architecture_page_names_existing_files_and_definitions():
    prose = re.sub(r"```.*?```", "", (ROOT / "docs/architecture.md").read_text(), flags=re.DOTALL)
    paths = re.findall(r"`([\w./]+(?:/|\.py|\.toml))`", prose)
    assert [
        p for p in paths if not (ROOT / p).exists() and not (ROOT / "jaxkern" / p).exists()
    ] == []
    source = "\n".join(path.read_text() for path in ROOT.glob("jaxkern/**/*.py"))
    assert set(re.findall(r"`@?(\w+)`", prose)) - set(re.findall(r"\w+", source)) == set()
