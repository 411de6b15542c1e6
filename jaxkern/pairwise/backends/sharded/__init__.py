"""The backend for points that are sharded by rows over the devices of a mesh."""
