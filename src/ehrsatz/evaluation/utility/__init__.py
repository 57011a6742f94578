"""Utility metrics: whether analyses of synthetic and of real patients give the same results."""
