"""Support vector machines. The docstring of `fit` describes the steps of a fit."""
