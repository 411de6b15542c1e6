"""scikit-learn adapters: they validate input, call `models` or `trees`, and issue warnings."""
