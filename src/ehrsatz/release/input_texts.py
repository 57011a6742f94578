"""Which texts of the raw input are shareable, counted independently for the scan.

The schema can only add suspicion here: identifier columns and persons are sought again in the raw tables.
"""

import re
from collections.abc import Iterator

import polars as pl

from ehrsatz.cohort import PATIENT, Cohort, conversion, normalization
from ehrsatz.cohort.blocks import iterate_columns
from ehrsatz.identifiers.columns import detect_identifier
from ehrsatz.identifiers.persons import PersonEvidence, find_person_columns
from ehrsatz.identifiers.value_patterns import DATE_PATTERN, NUMBER_PATTERN
from ehrsatz.inference import name_patterns
from ehrsatz.inference.dictionary_tables import describes_persons
from ehrsatz.inference.persons import cast_to_text, sample_as_text
from ehrsatz.release.cell_screening import sample_values

TEXT = pl.col("text")
IS_QUANTITY = TEXT.str.contains(f"{NUMBER_PATTERN}|{DATE_PATTERN}")
_PERSON = "__person"
_FLAG_VALUES = {"0", "1", "0.0", "1.0", *conversion.BOOLEAN_LITERALS, *conversion.BOOLEAN_LITERALS.values()}


def extract_tokens(text: pl.Expr) -> pl.Expr:
    """Return the list of lower-case words and codes in `text`. A code keeps its point, as in "e75.21"."""
    return text.str.to_lowercase().str.extract_all(r"[\p{L}\p{M}\p{N}]+(?:\.\p{N}+)*")


class InputTexts:
    """The texts of a real cohort, in lower case, by whether they may be shared.

    Attributes:
        frequent: Values, and their tokens, that at least `min_patients` persons have in a column that is no identifier.
        rare: The other values and tokens of such columns.
        dictionary_tokens: Tokens of the dictionaries.
        identifier_columns: (table, column) of keys, identifiers and free text, and of unlinked tables about persons.
        code_columns: (table, column) where a number is a code, and not a quantity.
    """

    def __init__(self, cohort: Cohort, min_patients: int) -> None:
        self.cohort, self._min_patients = cohort, min_patients
        self.identifier_columns: list[tuple[str, str]] = []
        self.code_columns: set[tuple[str, str]] = set()
        empty = pl.DataFrame(schema={"text": pl.String, _PERSON: pl.UInt32})
        value_persons, descriptions, persons = [empty], [empty.select(TEXT)], self._map_patients_to_persons()
        for table_name, table in cohort.schema.tables.items():
            is_linked = table_name in cohort.schema.linked_tables
            if not is_linked and describes_persons(table_name, cohort.schema, cohort.raw_tables):
                self.identifier_columns += [(table_name, name) for name in table.columns if not table.constant_row]
                continue
            for column_name, frame in self._list_text_columns(table_name):
                if is_linked:
                    value_persons.append(self._collect_value_persons(table_name, column_name, frame, persons))
                else:
                    texts = cast_to_text(frame.select(text=pl.col(column_name)).unique())
                    descriptions.append(texts.select(extract_tokens(TEXT)).explode("text").unique().collect())
        values = pl.concat(value_persons).with_columns(TEXT.str.to_lowercase())
        tokens = values.with_columns(extract_tokens(TEXT)).explode("text")
        counts = pl.concat([values, tokens]).drop_nulls("text").group_by("text").agg(pl.col(_PERSON).n_unique())
        self.frequent = counts.filter(pl.col(_PERSON) >= min_patients)["text"]
        self.rare = counts.filter(pl.col(_PERSON) < min_patients)["text"]
        self.dictionary_tokens = pl.concat(descriptions)["text"].drop_nulls()

    def _map_patients_to_persons(self) -> pl.LazyFrame:
        """Return each patient's person: the first patient with the same value in a column that birth dates confirm."""
        root_table = self.cohort.schema.linked_tables[0]
        patients = self.cohort.attach_patients(root_table).drop_nulls(PATIENT)
        if not self.cohort.schema.patients:
            patients = patients.unique(PATIENT, keep="first", maintain_order=True)
        columns = find_person_columns(sample_as_text(patients.drop(PATIENT), None))
        confirmed = [column.name for column in columns[:1] if column.evidence is PersonEvidence.BIRTH_DATE]
        person = pl.col(PATIENT)
        if confirmed:
            person = pl.when(pl.col(confirmed[0]).is_not_null()).then(person.min().over(confirmed[0])).otherwise(person)
        return patients.select(PATIENT, person.alias(_PERSON)).collect().lazy()

    def _list_text_columns(self, table_name: str) -> Iterator[tuple[str, pl.LazyFrame]]:
        """Yield the name and frame of each column that may have shareable text. Record identifier and code columns."""
        schema = self.cohort.schema
        table, is_linked = schema.tables[table_name], table_name in schema.linked_tables
        list_columns = {name for _, column_names in normalization.iterate_code_lists(table) for name in column_names}
        for column_name, dtype, frame in iterate_columns(self.cohort.raw_tables[table_name]):
            column = table.columns[column_name]
            if dtype.is_temporal() or not conversion.is_text_convertible(dtype):
                continue
            is_exempt = (
                column_name in list_columns
                or column_name == table.defines
                or self.cohort.is_declared_modeled(table_name, column_name)
            )
            subject = "" if is_linked else f"{table_name} {table.defines}"
            if (is_linked and (column.type == "label" or not column.is_modeled)) or (
                not is_exempt and _is_identifier(column_name, sample_values(frame, column_name, dtype), subject)
            ):
                self.identifier_columns.append((table_name, column_name))
                continue
            if is_linked and column.type in ("code", "category"):
                self.code_columns.add((table_name, column_name))
                if column.references and (key := schema.tables[column.references].defines):
                    self.code_columns.add((column.references, key))
            if not dtype.is_numeric() or (table_name, column_name) in self.code_columns or not is_linked:
                yield column_name, frame

    def _collect_value_persons(
        self, table_name: str, column_name: str, frame: pl.LazyFrame, persons: pl.LazyFrame
    ) -> pl.DataFrame:
        """Return each distinct text of a column, with up to `min_patients` of the persons who have it."""
        text = conversion.convert_to_key(pl.col("cell"), frame.collect_schema()[column_name]).alias("text")
        cells = frame.select(cell=pl.col(column_name)).unique().with_columns(text).drop_nulls("text")
        if (table_name, column_name) not in self.code_columns:
            cells = cells.filter(~IS_QUANTITY)
        if (distinct_cells := cells.collect()).is_empty():
            return pl.DataFrame(schema={"text": pl.String, _PERSON: pl.UInt32})
        rows = (
            self.cohort.attach_patients(table_name)
            .select(PATIENT, cell=pl.col(column_name))
            .join(persons, PATIENT, how="left")
        )
        rows = rows.select("cell", pl.coalesce(_PERSON, PATIENT)).unique().join(distinct_cells.lazy(), "cell")
        return rows.group_by("text").agg(pl.col(_PERSON).unique().head(self._min_patients)).explode(_PERSON).collect()


def _is_identifier(column_name: str, values: list[str], subject: str) -> bool:
    if _FLAG_VALUES.issuperset(map(str.lower, values)):
        return False
    is_date = sum(re.match(DATE_PATTERN, value) is not None for value in values) > 0.5 * len(values)
    is_compact_date = name_patterns.is_date_name(column_name) and all(
        re.fullmatch(r"\d{8}", value) for value in values[:20]
    )
    return not (is_date or is_compact_date) and detect_identifier(column_name, values, subject=subject) is not None
