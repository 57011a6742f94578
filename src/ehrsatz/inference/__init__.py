"""Infer a `Schema` from frames: each column's type, and each table's keys and roles."""
