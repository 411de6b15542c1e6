"""Semantic texton forests: per-pixel classification in a texton stage and a context stage."""
