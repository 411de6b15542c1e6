"""Histogram-based tree construction, one level of many trees at a time.

1. `settings` validates the hyperparameters, and `bootstrap` weights the samples for each tree.
2. `tuning` selects static array shapes, and `buffers` declares the arrays.
3. `grower` runs on the host. For each level it passes batches of nodes to `splitter`.
4. `splitter` runs on the device, with the bins of `binning` and the gains of `criteria`.
5. `pruning` and `postprocessing` convert the nodes to a `Forest`.
"""
