"""Choosing the fields, event types and timeline that describe a prepared cohort."""

from collections import defaultdict

import numpy as np
import polars as pl

from ehrsatz.arrays import Bins, EventType, FeatureSpec, RecordSpec, Timeline
from ehrsatz.arrays.operations import iterate_groups
from ehrsatz.cohort import PATIENT, Table
from ehrsatz.constraints.intervals import get_end_column
from ehrsatz.constraints.time_axis import END, ORIGIN, TIME
from ehrsatz.constraints.visits import VISIT_OFFSET
from ehrsatz.core.messages import format_list, log_warning
from ehrsatz.encoding.encoder import map_event_types
from ehrsatz.encoding.preprocessing import Preprocessing
from ehrsatz.encoding.spec import EVENT_TYPE, Encoding, EventTypeSpec, Field, Ranks
from ehrsatz.encoding.suppression import get_icd_prefix
from ehrsatz.statistics.binning import MAX_BINS, find_frequent_values, fit_bins
from ehrsatz.statistics.cohort_sample import PREVIOUS_TIME, STEP_COUNT, UNTIMED_COUNT, CohortSample

MAX_FLAT_CODES = 1024  # more codes are sampled in two steps: the family, then the subcode
FAMILY_SIZE = 128  # where a code system has no families
_UNIT_GAP = Bins(step=1, interval_counts=[1], low=[1], high=[1], weight=[1])
_PATIENTS_PER_TOKEN_GROUP = 500


class EncodingBuilder:
    """Accumulates the fields and event types of one `Encoding`."""

    def __init__(self, parameters: Preprocessing, sample: CohortSample, min_patients: int) -> None:
        self._parameters, self._schema = parameters, parameters.schema
        self._sample, self._min_patients = sample, min_patients
        self._fields: list[Field] = []
        self._features: list[FeatureSpec] = []
        self._event_type_specs: list[EventTypeSpec] = []
        self._event_types: list[EventType] = []
        self._sparse_columns: list[str] = []

    def build(self, ranks: dict[str, Ranks], calendar_end: float | None) -> Encoding:
        patients, events, row_count_bins = self._sample.patients, self._sample.events, self._parameters.row_count_bins
        static_fields: dict[str, int] = {}
        for name in [*filter(patients.columns.__contains__, (ORIGIN, END)), *_list_value_columns(patients)]:
            if (
                index := self._add_field(self._schema.patients or "patients", name, patients, is_static=True)
            ) is not None:
                static_fields[name] = index
        for table_index, table_name in enumerate(events):
            self._add_event_types(table_index, table_name)
        if self._sparse_columns:
            columns = format_list(self._sparse_columns, 40)
            log_warning(f"Empty in the output, as fewer than {self._min_patients} patients have a value: {columns}.")

        timeline = self._estimate_timeline()
        if has_sparse_times := timeline is None and any(rows[TIME].count() for rows in events.values()):
            log_warning(f"Times are empty in the output, as fewer than {self._min_patients} patients have one.")
        statics = {name: self._fields[index] for name, index in static_fields.items()}
        outcome = statics.get(self._schema.outcome.column) if self._schema.outcome else None
        is_calendar = self._parameters.time_axis.is_calendar and self._parameters.time_axis.visit_start is None
        layout = RecordSpec(
            features=self._features,
            static_features=self._list_features(list(static_fields.values())),
            event_types=self._event_types,
            timeline=timeline,
            has_untimed_rows=has_sparse_times or any(rows[TIME].has_nulls() for rows in events.values()),
            min_untimed_rows=self._estimate_minimum(self._sample.counts[UNTIMED_COUNT]),
            max_rows=sum(int(bins.upper_bounds[-1]) + 1 for bins in row_count_bins.values()),
            required_tables=[
                index
                for index, (name, bins) in enumerate(row_count_bins.items())
                if bins.lower_bounds[0] and not events[name][TIME].count()
            ],
            origin_feature=statics[ORIGIN].feature if ORIGIN in statics else None,
            end_feature=statics[END].feature if END in statics else None,
            outcome_feature=outcome.feature if outcome and len(outcome.bins or outcome.choices) <= 3 else None,
            calendar_end=calendar_end,
            has_calendar_steps=bool(is_calendar and ORIGIN in statics and timeline and not timeline.schedule),
        )
        return Encoding(
            normalized_schema=self._schema,
            time_axis=self._parameters.time_axis,
            constraints=self._parameters.constraints,
            layout=layout,
            fields=self._fields,
            static_fields=list(static_fields.values()),
            event_types=self._event_type_specs,
            row_count_bins=row_count_bins,
            ranks=ranks,
            rules=self._parameters.rules,
            era_tables=self._parameters.era_tables,
            tables_requiring_visit=[
                name for name, rows in events.items() if VISIT_OFFSET in rows and not rows[VISIT_OFFSET].has_nulls()
            ],
        )

    def _list_features(self, field_indices: list[int]) -> list[int]:
        return [feature for index in field_indices if (feature := self._fields[index].feature) is not None]

    def _add_field(
        self, table_name: str, name: str, rows: pl.DataFrame, *, is_static: bool = False, report_sparse: bool = True
    ) -> int | None:
        """Add the field for column `name` of `rows`, and return its index, or None if no value is releasable."""
        values, bins, choices = rows[name], None, []
        if values.dtype == pl.String:
            choices = _sort_by_frequency(values)
        else:
            # One year of age can decide what is possible, and more bins in a static field cost little.
            bins = fit_bins(values.to_numpy(), rows[PATIENT].to_numpy(), self._min_patients, MAX_BINS * (1 + is_static))
        size = len(bins or choices)
        if not size:
            if values.count() and report_sparse and not name.startswith("__"):
                self._sparse_columns.append(f"{table_name}.{name}")
            return None
        is_variable = size > 1 or values.has_nulls() or name in (ORIGIN, END)
        self._fields.append(
            Field(column=name, feature=len(self._features) if is_variable else None, bins=bins, choices=choices)
        )
        if is_variable:
            is_visit_table = table_name == self._schema.visits
            feature = FeatureSpec(
                name=f"{table_name}.{name}",
                value_count=size,
                bins=bins,
                is_subcode=not is_static and name == self._schema.tables[table_name].kind,
                is_visit_link=name == VISIT_OFFSET,
                is_visit_duration=is_visit_table
                and name == get_end_column(table_name, self._schema, self._parameters.time_axis),
                min_group_fraction=min(_PATIENTS_PER_TOKEN_GROUP / values.count(), 1.0) if is_static else 1.0,
            )
            self._features.append(feature)
        return len(self._fields) - 1

    def _add_event_types(self, table_index: int, table_name: str) -> None:
        table, rows = self._schema.tables[table_name], self._sample.events[table_name]
        column_names = [name for name in _list_value_columns(rows) if name not in (table.kind, table.rank)]
        per_type_columns = find_per_type_columns(
            rows, table.kind, [n for n in column_names if rows[n].dtype != pl.String]
        )
        families = _group_into_families(table, rows, per_type_columns)
        family_indices = {value: index for index, family in enumerate(families) for value in family}
        row_types = rows.with_columns(map_event_types(table.kind, family_indices, len(families) - 1))[
            EVENT_TYPE
        ].to_numpy()
        type_rows = {index: rows[row_indices] for index, row_indices in iterate_groups(row_types)}

        fields: dict[int, list[int | None]] = {
            index: [self._add_field(table_name, table.kind or "", part)] if len(families[index]) > 1 else []
            for index, part in type_rows.items()
        }
        for name in column_names:
            non_null_types = [index for index, part in type_rows.items() if part[name].count()]
            per_type_fields = {
                index: self._add_field(table_name, name, type_rows[index], report_sparse=False)
                for index in (non_null_types if name in per_type_columns else [])
            }
            sharing_types = [index for index in non_null_types if per_type_fields.get(index) is None]
            shared_rows, is_only_field = rows.filter(np.isin(row_types, sharing_types)), sharing_types == non_null_types
            shared_field = self._add_field(table_name, name, shared_rows, report_sparse=is_only_field)
            for index in non_null_types:
                fields[index].append(shared_field if index in sharing_types else per_type_fields[index])

        is_coded = table.kind and table.columns[table.kind].type == "code"
        by_code = sorted((index for index in fields if families[index]), key=families.__getitem__) if is_coded else []
        sort_indices, first_type = {index: position for position, index in enumerate(by_code)}, len(self._event_types)
        for index, optional_fields in fields.items():
            field_indices = [field for field in optional_fields if field is not None]
            value = families[index][0] if len(families[index]) == 1 else None
            self._event_type_specs.append(EventTypeSpec(table=table_name, value=value, fields=field_indices))
            event_type = EventType(
                table_index=table_index,
                features=self._list_features(field_indices),
                min_next_type=first_type + index * (not table.rank),
                code_sort_index=sort_indices.get(index),
            )
            self._event_types.append(event_type)

    def _estimate_minimum(self, counts: pl.Series) -> int:
        """Return the releasable minimum of a count that each patient has."""
        bins = fit_bins(counts.to_numpy().astype(float), np.arange(len(counts)), self._min_patients)
        return int(bins.lower_bounds[0]) if bins else 0

    def _estimate_timeline(self) -> Timeline | None:
        patients, times, previous_times = (
            self._sample.steps[name].to_numpy() for name in (PATIENT, TIME, PREVIOUS_TIME)
        )
        time_bins = fit_bins(times, patients, self._min_patients)
        if time_bins is None:
            return None
        frequent_times = find_frequent_values(times, patients, self._min_patients)
        is_scheduled = 1 < len(frequent_times) <= MAX_BINS and np.isin(times, frequent_times).mean() >= 0.99
        timeline = Timeline(
            start=time_bins,
            gap=_UNIT_GAP,
            max_time=float(time_bins.upper_bounds[-1]),
            min_steps=self._estimate_minimum(self._sample.counts[STEP_COUNT]),
            schedule=frequent_times.tolist() if is_scheduled else [],
        )
        is_first = np.isnan(previous_times)
        if is_scheduled:
            times, previous_times = timeline.to_ticks(times).clip(0), timeline.to_ticks(previous_times).clip(0)
        gaps = (times - previous_times).round(9)
        has_gap = ~is_first & (gaps > 0)
        timeline.start = fit_bins(times[is_first], patients[is_first], self._min_patients) or time_bins
        gap_bins = fit_bins(gaps[has_gap], patients[has_gap], self._min_patients)
        timeline.gap = gap_bins or _UNIT_GAP.model_copy(update={"step": timeline.start.step})
        return timeline


def _list_value_columns(rows: pl.DataFrame) -> list[str]:
    return [name for name in rows.columns if name not in (PATIENT, TIME, ORIGIN, END)]


def _sort_by_frequency(values: pl.Series) -> list[str]:
    counts = values.drop_nulls().alias("value").value_counts()
    return counts.sort(["count", "value"], descending=[True, False])["value"].to_list()


def find_per_type_columns(rows: pl.DataFrame, type_column: str | None, numeric_columns: list[str]) -> list[str]:
    """Return the numeric columns that hold a different variable for each event type, as a test's result does."""
    if not type_column:
        return []
    return [
        name for name in numeric_columns if len(numeric_columns) == 1 or _depends_on_type(rows[type_column], rows[name])
    ]


def _depends_on_type(event_types: pl.Series, values: pl.Series) -> bool:
    """Return whether the event type explains a tenth of the variance of the values' ranks."""
    ranked, rank = pl.DataFrame({"type": event_types, "rank": values.rank()}).drop_nulls("rank"), pl.col("rank")
    within, total = ranked.select((rank - rank.mean().over("type")).var(), total=rank.var()).row(0)
    return bool(total) and within < 0.9 * total


def _group_into_families(table: Table, rows: pl.DataFrame, per_type_columns: list[str]) -> list[list[str]]:
    """Return each event type's values of the type column, most frequent first. An empty list stands for null."""
    if not table.kind:
        return [[]] * bool(len(rows))
    values = _sort_by_frequency(rows[table.kind])
    has_number = pl.any_horizontal(False, pl.col(per_type_columns).is_not_null())
    measured_values = set(rows.filter(has_number)[table.kind]) if per_type_columns else set()
    families: dict[str | int, list[str]] = defaultdict(list)
    for index, value in enumerate(values):
        if len(values) > MAX_FLAT_CODES / 4 and table.columns[table.kind].system == "icd":
            families[get_icd_prefix(value)].append(value)
        elif len(values) > MAX_FLAT_CODES and index >= MAX_FLAT_CODES / 2 and value not in measured_values:
            families[index // FAMILY_SIZE].append(value)
        else:
            families[value].append(value)
    return [*families.values(), *[[]] * rows[table.kind].has_nulls()]
