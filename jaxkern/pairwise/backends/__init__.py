"""The `GramBackend` protocol, its three implementations and `select_backend`."""
