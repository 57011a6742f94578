"""Fidelity, utility, privacy and validity metrics for any generator's tables. This package does no I/O or plotting."""
