"""Eager evaluation on a CPU, by a few small executables that the host calls for each panel.

A panel is a buffer for a fixed number of points, and features are padded to a bucket size. The
executables therefore serve all row counts, and both training and prediction.
"""
