"""Image processing primitives. This package contains no learning."""
