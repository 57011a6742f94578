"""Errors, logging, progress, result types and spilling to disk, which every other package may use."""
