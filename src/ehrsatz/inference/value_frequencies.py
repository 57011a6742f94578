"""A column's distinct texts with their row counts, on which every inference about its values runs."""

import polars as pl

from ehrsatz.cohort import conversion

TEXT = pl.col("text")
MIN_MATCH_FRACTION = 0.9  # with this fraction of numbers or dates, the other cells are errors and not categories
MIN_FREQUENT_ROWS = 11  # a spelling in fewer rows cannot pass the default threshold on patients


class ValueFrequencies:
    """A column's distinct texts and their frequencies. `counts` has the columns `text` and `row_count`."""

    def __init__(self, counts: pl.DataFrame, null_count: int) -> None:
        self.counts, self.null_count = counts, null_count
        self.texts = counts["text"]
        self.row_count = int(counts["row_count"].sum())

    @classmethod
    def from_column(cls, frame: pl.LazyFrame, column_name: str, dtype: pl.DataType) -> ValueFrequencies:
        raw_counts = frame.group_by(pl.col(column_name).alias("cell")).agg(row_count=pl.len().cast(pl.Int64))
        counts = raw_counts.group_by(text=conversion.convert_to_text(pl.col("cell"), dtype)).agg(
            pl.col("row_count").sum()
        )
        sorted_counts = counts.sort(["row_count", "text"], descending=[True, False]).collect()
        return cls(sorted_counts.drop_nulls(), int(sorted_counts.filter(TEXT.is_null())["row_count"].sum()))

    def split(self, separator: str) -> ValueFrequencies:
        """Return the frequencies of the items of each text, split at `separator`."""
        items = self.counts.with_columns(TEXT.str.split(separator)).explode("text").with_columns(TEXT.str.strip_chars())
        return ValueFrequencies.merge([ValueFrequencies(items.filter(TEXT != ""), self.null_count)])

    @classmethod
    def merge(cls, parts: list[ValueFrequencies]) -> ValueFrequencies:
        counts = pl.concat(part.counts for part in parts).group_by("text").agg(pl.col("row_count").sum())
        return cls(counts.sort(["row_count", "text"], descending=[True, False]), sum(part.null_count for part in parts))

    def filter(self, condition: pl.Expr | pl.Series) -> ValueFrequencies:
        return ValueFrequencies(self.counts.filter(condition), self.null_count)

    def get_fraction(self, condition: pl.Expr | pl.Series) -> float:
        """Return the fraction of non-null rows whose text satisfies `condition`."""
        return self.filter(condition).row_count / self.row_count if self.row_count else 0.0

    def map_texts(self, text: pl.Expr) -> ValueFrequencies:
        """Return the frequencies of the non-null values of `text`, an expression of `TEXT`."""
        mapped = self.counts.with_columns(text=text).drop_nulls()
        return ValueFrequencies.merge([ValueFrequencies(mapped, self.null_count)])

    @property
    def is_categorical(self) -> bool:
        """Return whether nearly all rows have a frequent text, so that a category would keep them."""
        return self.get_fraction(pl.col("row_count") >= MIN_FREQUENT_ROWS) >= 0.98
