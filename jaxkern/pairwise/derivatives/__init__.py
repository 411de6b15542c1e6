"""Gram matrices of a kernel's derivatives in its points."""
