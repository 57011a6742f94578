"""Reading and writing extracts. `protocols` declares the interfaces of a file format."""

from ehrsatz.io.reading import read, read_conformed
from ehrsatz.io.staging import check_output, write_atomically
from ehrsatz.io.writing import check_format, write, write_exclusions, write_provenance, write_schema, write_tables

__all__ = [
    "check_format",
    "check_output",
    "read",
    "read_conformed",
    "write",
    "write_atomically",
    "write_exclusions",
    "write_provenance",
    "write_schema",
    "write_tables",
]
