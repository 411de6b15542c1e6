"""Decomposition of a kernel into metrics and a formula, and the choice of tile shapes."""
