"""Recognizing the keypoints of a model image, and locating that image in a frame.

`recognizer` is the estimator. Its `fit` runs `training`, which renders `views` of the model image
and builds a `model`, optionally with a classifier of `viewpoints`. Its `locate` runs
`localization`: blob `detection`, RANSAC in `homographies`, refinement in `alignment`, and a test
for ambiguous `symmetries`.

Unit coordinates have their origin at the center of the model image, and half of its longer side as
their unit of length.
"""
