"""The reasons for what was inferred of an extract."""

from collections import defaultdict


class Evidence:
    """Reasons by table and column. They have names, counts and fractions, and never a cell's value."""

    def __init__(self) -> None:
        self._reasons: dict[str, dict[str, list[str]]] = defaultdict(dict)

    def get_reasons(self, table_name: str, column_name: str = "") -> list[str]:
        """Return the mutable list of a column's reasons or, without `column_name`, of the table's own."""
        return self._reasons[table_name].setdefault(column_name, [])

    def add(self, table_name: str, column_name: str, reason: str) -> None:
        self.get_reasons(table_name, column_name).append(reason)

    def __str__(self) -> str:
        lines = []
        for table_name, columns in self._reasons.items():
            lines.append(f"{table_name}: {'; '.join(columns.get('', []))}".removesuffix(" "))
            lines += [f"  {name}: {'; '.join(reasons)}" for name, reasons in columns.items() if name and reasons]
        return "\n".join(lines)
