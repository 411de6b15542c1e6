"""Part-based object detection: the estimator, its model, its training and the scene search."""
