"""Kernel ridge regression: exact, on landmarks and robust, and its leave-one-out residuals."""
