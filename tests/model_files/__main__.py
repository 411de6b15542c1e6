from pathlib import Path

import numpy as np

import jaxkern as jk
from tests.model_files import compute_output, create_recipes

for name, (create_model, x) in create_recipes().items():
    path = Path(__file__).with_name(f"{name}.npz")
    if not path.exists():
        model = create_model()
        output = compute_output(model, x)
        jk.save({"model": model, "x": x, "answer": output}, path)
        np.testing.assert_array_equal(compute_output(jk.load(path)["model"], x), output)
