"""A fitted model: everything that sampling needs, and no patient records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
from pydantic import BaseModel

from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.cohort import Cohort, Schema
from ehrsatz.conditions import ConditionEvaluator
from ehrsatz.constraints.time_axis import Frames
from ehrsatz.core.messages import format_list, log_warning, raise_if_problems
from ehrsatz.core.parameters import check_minimum, resolve_seed
from ehrsatz.core.progress import show_progress_bar
from ehrsatz.encoding import Decoder, Encoding
from ehrsatz.io.reading import PathName
from ehrsatz.models import load_generator_class
from ehrsatz.models.base import Generator
from ehrsatz.pipeline.migrations import Arrays, Json
from ehrsatz.pipeline.model_file import deserialize_table, read_model_file, serialize_table, write_model_file
from ehrsatz.pipeline.rejection_sampling import RejectionSampler
from ehrsatz.report import Summary
from ehrsatz.report.training import summarize_history
from ehrsatz.training import distributed
from ehrsatz.training.context import History
from ehrsatz.training.devices import check_device, resolve_device


class FitMetadata(BaseModel):
    """The options, training set size and training history of a fit."""

    model: str
    seed: int
    patient_count: int
    min_patients: int
    epochs: int | None = None
    time_limit: float | None = None
    settings: dict[str, Any] = {}
    history: History = {}


@dataclass(frozen=True, repr=False)
class Model:
    metadata: FitMetadata
    encoding: Encoding
    schema: Schema  # of the raw tables, before normalization
    tables: Frames  # the raw tables' column types, and the releasable rows of lookup tables
    generator: Generator

    def __repr__(self) -> str:
        metadata = self.metadata
        return f"<ehrsatz {metadata.model} model of {metadata.patient_count:,} patients, seed {metadata.seed}>"

    def sample(
        self, n: int | None = None, *, seed: int | None = None, where: str | Sequence[str] = (), device: str = "auto"
    ) -> Cohort:
        """Sample `n` synthetic patients; by default, as many as the model was fitted to.

        Each satisfies the schema's rules and every condition in `where`, such as "sex = F", "age between 40 and 60" or
        "has I10". `device` runs the networks; "auto" is the CPU.
        """
        raise_if_problems([*check_minimum(1, n=n), *check_minimum(0, seed=seed), *check_device(device)])
        generator = self.generator.to_device(resolve_device(device, prefer_cuda=False))
        n, rng, schema = (
            n or self.metadata.patient_count,
            np.random.default_rng(distributed.broadcast_object(resolve_seed(seed))),
            self.schema,
        )
        rank_rng = rng.spawn(distributed.get_world_size())[distributed.get_rank()]
        where = [where] if isinstance(where, str) else list(where)
        decoder, repairs = Decoder(self.encoding, schema, self.tables, rng), Counter[str]()
        sampler = RejectionSampler(
            n, where, self.metadata.min_patients, self.metadata.patient_count, self.encoding.rules
        )

        def build_cohort(raw_tables: Frames) -> Cohort:
            return Cohort({name: rows.lazy() for name, rows in raw_tables.items()}, schema)

        ConditionEvaluator(build_cohort(self.tables)).find_matches(
            sampler.where, "the condition"
        )  # validate `where` before sampling
        with show_progress_bar("Sampling") as set_progress:
            while not sampler.is_done:
                batch_size = sampler.compute_batch_size(generator.batch_size * distributed.get_world_size())
                rank_batch_size = -(-batch_size // distributed.get_world_size())
                for records in distributed.all_gather_objects(generator.sample(rank_batch_size, rank_rng, repairs)):
                    decoder.decode(records, lambda raw_tables: sampler(build_cohort(raw_tables)))
                set_progress(sampler.accepted_count / n)
        repairs = sum(distributed.all_gather_objects(repairs), Counter())
        provenance = self._build_provenance(n) | {
            "where": where,
            "redrawn": sampler.log_summary(),
            "repaired": dict(+repairs),
        }
        if +repairs:
            log_warning(
                f"Repaired {format_list(f'{total:,} {description}' for description, total in (+repairs).items())}."
            )
        if removed_counts := decoder.removed_counts:
            tables = format_list(f"{name} ({row_count:,})" for name, row_count in removed_counts.items())
            log_warning(f"Left out sampled rows that broke a constraint or had no row to refer to: {tables}.")
        synthetic = Cohort(decoder.collect_tables(), schema)
        synthetic.provenance = {name: value for name, value in provenance.items() if value}
        return synthetic

    def training_log(self) -> Summary:
        """Return each epoch's metrics. The result prints as a table, and displays curves in a notebook."""
        return Summary(f"Training of {self.metadata.model}", summarize_history(self.metadata.history))

    def save(self, path: PathName, *, force: bool = False) -> None:
        """Write one file that only its owner can read. `ehrsatz.load` opens it."""
        groups = {
            "weights": self.generator.weights,
            "tokens": self.generator.census.to_arrays(),
            "tables": {name: serialize_table(rows) for name, rows in self.tables.items()},
        }
        write_model_file(path, build_header(self), groups, force=force)

    def _build_provenance(self, patient_count: int) -> dict[str, Any]:
        """Return the output's metadata. It omits the seed, which would let an attacker confirm a guess of the data."""
        return {
            "synthetic": True,
            "note": "Every patient in these tables is invented by a model of real ones.",
            "generator": f"ehrsatz {version('ehrsatz')}",
            "model": self.metadata.model,
            "settings": self.metadata.model_dump(include={"min_patients", "epochs", "time_limit"})
            | self.metadata.settings,
            "patients": patient_count,
            "privacy": "not evaluated",
        }


def load(path: PathName) -> Model:
    """Open a model that `Model.save` or `ehrsatz fit` wrote."""
    return read_model_file(path, _build_model)


def build_header(model: Model) -> Json:
    """Return the JSON part of a model's file."""
    return {
        "metadata": model.metadata.model_dump(),
        "settings": model.generator.settings,
        "schema": model.schema.model_dump(mode="json"),
        "encoding": model.encoding.model_dump(mode="json"),
    }


def _build_model(header: Json, groups: dict[str, Arrays]) -> Model:
    metadata, encoding = FitMetadata(**header["metadata"]), Encoding(**header["encoding"])
    schema, tokens = Schema(**header["schema"]), TokenStatistics.from_arrays(groups["tokens"])
    generator = load_generator_class(metadata.model)(encoding.layout, tokens, header["settings"], groups["weights"])
    tables = {name: deserialize_table(groups["tables"][name]) for name in schema.tables}
    return Model(metadata, encoding, schema, tables, generator)
