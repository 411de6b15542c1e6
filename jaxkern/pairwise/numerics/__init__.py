"""Arithmetic that keeps Gram entries within the error bound of docs/precision.md."""
