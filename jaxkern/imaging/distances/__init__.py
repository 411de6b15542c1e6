"""Distance transforms, as minima over shifted copies of an image."""
