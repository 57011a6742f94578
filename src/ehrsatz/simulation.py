"""A simulated colorectal cancer registry, for trying ehrsatz without real data. Stage drives treatment and survival."""

from datetime import date

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import Cohort

_FIRST_DAY, _LAST_DIAGNOSIS_DAY, _LAST_DAY = (
    (day - date(1970, 1, 1)).days for day in (date(2010, 1, 1), date(2019, 12, 31), date(2022, 12, 31))
)
FAULT_NAMES = (
    "diagnosis before birth",
    "event after death",
    "end before start",
    "pathology before surgery",
    "death undated",
)
_STAGES = np.array(["I", "II", "III", "IV"])


def simulate_registry(
    patient_count: int = 2000, *, seed: int = 0, transfer_count: int = 0, fault_count: int = 0
) -> Cohort:
    """Simulate tables of patients, examinations, pathology, surgery, chemotherapy and radiotherapy, from no real data.

    `transfer_count` patients are diagnosed more than 90 days before their first treatment. `fault_count` others have an
    impossible record, cycling through `FAULT_NAMES`.
    """
    rng = np.random.default_rng(seed)
    tables = _RegistrySimulator(patient_count, rng).build_tables()
    if transfer_count or fault_count:
        _inject_faults(tables, rng, transfer_count, fault_count)
    return Cohort.from_frames(None, **tables)


def _inject_faults(
    tables: dict[str, pl.DataFrame], rng: np.random.Generator, transfer_count: int, fault_count: int
) -> None:
    def set_values(table_name: str, column_name: str, keys: Array, value: pl.Expr) -> None:
        is_selected = pl.col("patient_id").is_in(keys.tolist())
        tables[table_name] = tables[table_name].with_columns(
            pl.when(is_selected).then(value).otherwise(column_name).alias(column_name)
        )

    def shift_date(column_name: str, days: int | pl.Expr) -> pl.Expr:
        return pl.col(column_name) + pl.duration(days=days)

    # Every fault is applicable to a deceased patient with surgery and a pathology report.
    deceased_ids = tables["patients"].filter(died=1)["patient_id"]
    faulty_ids = rng.choice(np.intersect1d(tables["pathology"]["patient_id"], deceased_ids), fault_count, replace=False)
    transfer_ids = rng.choice(np.setdiff1d(tables["patients"]["patient_id"], faulty_ids), transfer_count, replace=False)
    delays = pl.lit(pl.Series(91 + rng.exponential(240, len(tables["patients"])).astype(int)))
    set_values("patients", "diagnosis_date", transfer_ids, shift_date("diagnosis_date", -delays))
    late_birth_ids, late_exam_ids, early_discharge_ids, early_pathology_ids, undated_death_ids = (
        faulty_ids[index :: len(FAULT_NAMES)] for index in range(len(FAULT_NAMES))
    )
    set_values("patients", "birth_date", late_birth_ids, shift_date("diagnosis_date", 30))
    set_values("examinations", "exam_date", late_exam_ids, shift_date("exam_date", _LAST_DAY - _FIRST_DAY + 1))
    set_values("surgery", "discharge_date", early_discharge_ids, shift_date("surgery_date", -2))
    set_values("pathology", "pathology_date", early_pathology_ids, shift_date("pathology_date", -9))
    set_values("patients", "death_date", undated_death_ids, pl.lit(None))


class _RegistrySimulator:
    """Arrays have shape (patient_count,). `diagnosis_day` counts from 1970-01-01; other days from diagnosis."""

    def __init__(self, patient_count: int, rng: np.random.Generator) -> None:
        self.patient_count, self.rng = patient_count, rng
        self.is_male = self.draw_bernoulli(0.58)
        self.age = rng.normal(64, 11, patient_count).clip(25, 95)
        self.is_rectal = self.draw_bernoulli(0.3 + 0.1 * self.is_male)
        self.stage = rng.choice(4, patient_count, p=[0.2, 0.28, 0.34, 0.18])
        self.diagnosis_day = rng.integers(_FIRST_DAY, _LAST_DIAGNOSIS_DAY + 1, patient_count)

        self.has_surgery = self.draw_bernoulli(np.array([0.98, 0.97, 0.95, 0.5])[self.stage])
        self.has_radiotherapy = self.is_rectal & self.draw_bernoulli(np.array([0.05, 0.6, 0.8, 0.25])[self.stage])
        self.has_chemotherapy = self.draw_bernoulli(
            np.array([0.02, 0.3, 0.9, 0.9])[self.stage] * np.where(self.age > 78, 0.4, 1)
        )
        self.has_chemotherapy |= ~self.has_surgery
        first_treatment_day = rng.gamma(4, 5, patient_count).round().clip(1, 85)
        self.radiation_day = first_treatment_day
        self.surgery_day = first_treatment_day + self.has_radiotherapy * rng.integers(70, 110, patient_count)
        postoperative_day = self.surgery_day + rng.integers(21, 56, patient_count)
        self.chemotherapy_day = np.where(self.has_surgery, postoperative_day, first_treatment_day)

        annual_hazard = np.array([0.015, 0.04, 0.1, 0.45])[self.stage] * np.exp(
            0.035 * (self.age - 64) + 0.15 * self.is_male
        )
        annual_hazard *= np.where(self.has_chemotherapy & (self.stage >= 2), 0.7, 1)
        death_day = first_treatment_day + np.ceil(365 * rng.exponential(1 / annual_hazard))
        censoring_day = np.minimum(_LAST_DAY - self.diagnosis_day, 90 + np.ceil(rng.exponential(9000, patient_count)))
        self.died, self.follow_up_end_day = death_day <= censoring_day, np.minimum(death_day, censoring_day)

    def draw_bernoulli(self, probability: float | Array) -> Array:
        return self.rng.random(self.patient_count) < probability

    def build_tables(self) -> dict[str, pl.DataFrame]:
        return {
            "patients": self._build_patients(),
            "examinations": self._build_examinations(),
            "pathology": self._build_pathology(),
            "surgery": self._build_surgery(),
            "chemotherapy": self._build_chemotherapy(),
            "radiotherapy": self._build_radiotherapy(),
        }

    def _build_table(
        self, patient_indices: Array, keep_mask: Array, days: dict[str, Array], **values: Array
    ) -> pl.DataFrame:
        """Return the rows in `keep_mask` whose first date is within follow-up. Later dates are clipped; NaN is null."""
        dates = {
            name: self.diagnosis_day[patient_indices] + np.minimum(day, self.follow_up_end_day[patient_indices])
            for name, day in days.items()
        }
        frame = pl.DataFrame({"patient_id": patient_indices + 1, **dates, **values}, nan_to_null=True)
        frame = frame.with_columns(pl.col(list(days)).cast(pl.Int32).cast(pl.Date))
        return frame.filter(keep_mask & (next(iter(days.values())) <= self.follow_up_end_day[patient_indices])).sort(
            "patient_id", next(iter(days)), maintain_order=True
        )

    def _build_patient_rows(self, keep_mask: Array, days: dict[str, Array], **values: Array) -> pl.DataFrame:
        return self._build_table(np.arange(self.patient_count), keep_mask, days, **values)

    def _build_patients(self) -> pl.DataFrame:
        days = {
            "birth_date": -np.round(self.age * 365.25),
            "diagnosis_date": np.zeros(self.patient_count),
            "last_contact_date": self.follow_up_end_day,
            "death_date": np.where(self.died, self.follow_up_end_day, np.nan),
        }
        colon_codes = self.rng.choice(
            ["C18.0", "C18.2", "C18.4", "C18.6", "C18.7"], self.patient_count, p=[0.15, 0.25, 0.12, 0.08, 0.4]
        )
        return self._build_patient_rows(
            np.ones(self.patient_count, bool),
            days,
            sex=np.where(self.is_male, "M", "F"),
            icd10_code=np.where(self.is_rectal, "C20", colon_codes),
            stage=_STAGES[self.stage],
            bmi=np.where(self.draw_bernoulli(0.08), np.nan, self.rng.normal(25 - 0.5 * self.stage, 3.2).round(1)),
            died=self.died.astype(int),
        )

    def _build_examinations(self) -> pl.DataFrame:
        """Simulate two blood tests at diagnosis and at checkups for five years. The tumor marker rises before death."""
        checkup_days = np.array([0, 182, 365, 730, 1095, 1460, 1825])
        patient_indices = np.repeat(np.arange(self.patient_count), len(checkup_days))
        day = np.tile(checkup_days, self.patient_count)
        day = day + (day > 0) * self.rng.integers(-21, 22, len(day))
        attended = (day == 0) | (self.rng.random(len(day)) < 0.8)
        tumor_burden = self.stage[patient_indices] * np.where((day == 0) | ~self.has_surgery[patient_indices], 1, 0.3)
        days_to_end = np.abs(self.follow_up_end_day[patient_indices] - day)
        tumor_burden = tumor_burden + 3 * self.died[patient_indices] * np.exp(-days_to_end / 300)
        patient_effect = self.rng.normal(size=(2, self.patient_count))[:, patient_indices]
        noise, is_male = self.rng.normal(size=(2, len(day))), self.is_male[patient_indices]
        results = {
            "CEA": np.exp(0.7 + 0.6 * tumor_burden + 0.5 * patient_effect[0] + 0.3 * noise[0]),
            "haemoglobin": 12.8 + 1.2 * is_male - 0.5 * tumor_burden + patient_effect[1] + 0.6 * noise[1],
        }
        tests = [
            self._build_table(
                patient_indices, attended, {"exam_date": day}, test=np.full(len(day), test), value=value.round(1)
            )
            for test, value in results.items()
        ]
        return pl.concat(tests).sort("patient_id", "exam_date", maintain_order=True)

    def _build_pathology(self) -> pl.DataFrame:
        examined_count = 6 + self.rng.negative_binomial(6, 0.3, self.patient_count)
        positive_count = (self.stage >= 2) * np.minimum(
            self.rng.geometric(np.where(self.stage == 3, 0.2, 0.35)), examined_count
        )
        return self._build_patient_rows(
            self.has_surgery,
            {"pathology_date": self.surgery_day + self.rng.integers(3, 9, self.patient_count)},
            histology=self.rng.choice(
                ["adenocarcinoma", "mucinous", "signet ring"], self.patient_count, p=[0.88, 0.1, 0.02]
            ),
            grade=1 + self.rng.binomial(2, 0.35 + 0.08 * self.stage),
            nodes_examined=examined_count,
            nodes_positive=positive_count,
        )

    def _build_surgery(self) -> pl.DataFrame:
        is_open = self.draw_bernoulli(0.15 + 0.1 * self.stage)
        stay_days = 3 + self.rng.poisson(np.where(is_open, 8, 4))
        rectal_procedure = np.where(self.draw_bernoulli(0.8), "anterior resection", "abdominoperineal resection")
        return self._build_patient_rows(
            self.has_surgery,
            {"surgery_date": self.surgery_day, "discharge_date": self.surgery_day + stay_days},
            procedure=np.where(self.is_rectal, rectal_procedure, "colectomy"),
            approach=np.where(is_open, "open", "laparoscopic"),
        )

    def _build_chemotherapy(self) -> pl.DataFrame:
        cycle_count = np.where(self.draw_bernoulli(0.65), 12, self.rng.integers(2, 12, self.patient_count))
        doublet = np.where((self.stage == 3) & self.draw_bernoulli(0.5), "FOLFIRI", "FOLFOX")
        return self._build_patient_rows(
            self.has_chemotherapy,
            {"start_date": self.chemotherapy_day, "end_date": self.chemotherapy_day + 14 * cycle_count},
            regimen=np.where((self.stage < 2) | (self.age > 75), "capecitabine", doublet),
        )

    def _build_radiotherapy(self) -> pl.DataFrame:
        is_short_course = self.draw_bernoulli(0.25)
        return self._build_patient_rows(
            self.has_radiotherapy,
            {"start_date": self.radiation_day, "end_date": self.radiation_day + np.where(is_short_course, 4, 37)},
            dose_gy=np.where(is_short_course, 25.0, 50.4),
            fractions=np.where(is_short_course, 5, 28),
        )
