"""The portable backend: compiled XLA loops over tiles on one device."""
