"""Validation, casting, sharding and preprocessing of kernels and data sets."""
