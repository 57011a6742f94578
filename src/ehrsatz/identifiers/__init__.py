"""Evidence that a column name, a column's values or a text identifies a person. This package makes no decisions."""
