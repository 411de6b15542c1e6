"""Non-maximum suppression of bounding boxes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def suppress_non_maxima(
    boxes: jax.Array, scores: jax.Array, count: int, overlap: jax.Array | float
) -> tuple[jax.Array, jax.Array]:
    """Return the indices and scores of the best `count` boxes that overlap no better box.

    `boxes` has shape (4, n): tops, lefts, bottoms and rights. `overlap` is the maximum intersection
    over union. If fewer than `count` boxes remain, the last scores are -inf.
    """
    tops, lefts, bottoms, rights = boxes.astype(scores.dtype)
    areas = (bottoms - tops) * (rights - lefts)

    def select_box(scores: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        best = scores.argmax()
        height = jnp.minimum(bottoms, bottoms[best]) - jnp.maximum(tops, tops[best])
        width = jnp.minimum(rights, rights[best]) - jnp.maximum(lefts, lefts[best])
        intersection = jnp.maximum(height, 0) * jnp.maximum(width, 0)
        is_suppressed = intersection > overlap * (areas + areas[best] - intersection)
        return jnp.where(is_suppressed, -np.inf, scores).at[best].set(-np.inf), (best, scores[best])

    return lax.scan(select_box, scores, length=count)[1]
