"""Fidelity metrics: the statistical similarity of synthetic and real patients."""
