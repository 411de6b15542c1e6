"""Random forests and random ferns.

`features` defines the values that a node can test, in tables and in images. `builder` grows trees
level by level from histograms of those values. The modules here hold the public fit functions and
the fitted models.
"""

from jaxkern.trees.ferns import Ferns, fit_ferns
from jaxkern.trees.fit import fit_forest_classifier, fit_forest_regressor
from jaxkern.trees.forest import Forest
from jaxkern.trees.proximity_kernel import LeafAgreement

__all__ = [
    "Ferns",
    "Forest",
    "LeafAgreement",
    "fit_ferns",
    "fit_forest_classifier",
    "fit_forest_regressor",
]
