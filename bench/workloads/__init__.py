"""Inputs, timed calls and error functions of the benchmarks, one module per topic."""
