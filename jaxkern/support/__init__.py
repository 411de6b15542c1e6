"""Infrastructure for all layers: validation, devices, loop drivers, sharding, memory and files."""
