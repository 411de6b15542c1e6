import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / ".ci" / "check_layers.py"


@pytest.mark.parametrize(
    ("subpackage", "line", "is_allowed"),
    [
        ("kernels", "from jaxkern.support import memory", True),
        ("kernels", "from . import base", True),
        ("kernels", "from jaxkern.pairwise import gram", False),
        ("kernels", "from ..pairwise import gram", False),
        ("kernels", "def f():\n    from jaxkern import gram", False),
        ("kernels", "import jaxkern", False),
        ("linalg", "from jaxkern.kernels import RBF", False),
        ("solvers", "from jaxkern.linalg import LinearOperator", True),
        ("solvers", "from jaxkern.pairwise import gram", False),
        ("solvers", "from jaxkern.kernels import RBF", False),
        ("models", "from jaxkern.pairwise import gram", True),
        ("models", "from jaxkern.pairwise import problem", False),
        ("models", "from jaxkern.pairwise.operator import gram", False),
    ],
)
def test_check_layers_accepts_only_allowed_imports(subpackage, line, is_allowed, tmp_path):
    package = tmp_path / "jaxkern"
    sources = {"pairwise/__init__.py": '__all__ = ["gram"]', f"{subpackage}/new.py": line}
    for name, source in sources.items():
        (package / name).parent.mkdir(parents=True)
        (package / name).write_text(source)
    result = subprocess.run([sys.executable, SCRIPT, package], capture_output=True, text=True)
    assert (result.returncode == 0) == is_allowed
    assert is_allowed or f"{subpackage} may not import" in result.stderr


def test_package_import_loads_no_slow_dependency():
    script = "import sys, jaxkern; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "jaxkern.pairwise.operator" in modules
    assert not {"sklearn", "scipy.sparse", "matplotlib", "jax.experimental.pallas"} & set(modules)
