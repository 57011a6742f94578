"""cBioPortal studies: tab-separated data files with `#` header lines, each described by a `meta_` file."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import polars as pl

from ehrsatz.cohort import Cohort, Column, Schema, Storage, Table
from ehrsatz.cohort.storage import ColumnStorage, unescape_column_name
from ehrsatz.core.messages import InputError, Problem, format_count, format_list, log_warning
from ehrsatz.identifiers.texts import redact_name
from ehrsatz.io.formats.delimited import TEXT, parse_delimited, read_text_blocks
from ehrsatz.io.formats.delimited_writer import write_delimited
from ehrsatz.io.formulas import escape_formulas
from ehrsatz.io.protocols import Format, ParsedTable, Reader, WrittenTable
from ehrsatz.io.sources import PROVENANCE_FILE, Source
from ehrsatz.io.standards.protocol import Standard

_PATIENT_KEY, _SAMPLE_KEY, _MUTATION_SAMPLE_KEY, _GENE = (
    "PATIENT_ID",
    "SAMPLE_ID",
    "Tumor_Sample_Barcode",
    "Hugo_Symbol",
)
_PATIENTS, _SAMPLES, _TIMELINE, _MUTATIONS = "PATIENT_ATTRIBUTES", "SAMPLE_ATTRIBUTES", "TIMELINE", "MAF"  # datatypes
# The datatype of a file that no meta file describes.
_DATATYPE_PATTERNS = {
    _PATIENTS: r"data_(bcr_)?clinical(_data)?_patients?",
    _SAMPLES: r"data_(bcr_)?clinical(_data)?(_samples?)?",
    _TIMELINE: r"data_timeline.*",
    _MUTATIONS: r"data_mutations?(_extended)?",
}
_MAX_META_FILE_LENGTH = 100_000  # characters; a data file may have "meta" in its name too
_STUDY_ID, _STUDY_PREFIX = "cancer_study_identifier", "study."  # the prefix marks the fields of meta_study.txt
# These name files, or say that the data is that of a publication.
_OMITTED_FIELDS = ("data_filename", "tags_file", "pmid", "citation")
# Positions and alleles can identify a person, and would be meaningless once binned, so other MAF columns are dropped.
_MUTATION_CODES = (_GENE, "Entrez_Gene_Id", "Chromosome", "HGVSp_Short", "Amino_Acid_Change", "NCBI_Build")
_MUTATION_FIELDS = ("Variant_Classification", "Variant_Type", "Mutation_Status", "t_ref_count", "t_alt_count")


@dataclass(frozen=True)
class _DataFileReader(Reader):
    metadata: dict[str, str]

    def read_table(self, path: Path, sheet: str | None, table_name: str, declared: Storage) -> ParsedTable:
        text_blocks = read_text_blocks(path, table_name, declared.encoding)
        text = next(text_blocks, "")
        comments = re.findall(r"\A(?:#.*\n|[\t ]*\n)*", text)[0]
        options = declared.apply_overrides(Storage(separator="\t", header=True))
        parsed = parse_delimited(chain([text[len(comments) :]], text_blocks), table_name, options)
        column_names = parsed.frame.collect_schema().names()
        rows = [line[1:].split("\t") for line in comments.splitlines() if line.strip()]
        # Only a clinical file has attribute definitions. Any other comment is free text about the real data.
        attribute_rows = [row for row in rows if self.metadata["datatype"] in (_PATIENTS, _SAMPLES) and len(row) > 1]
        if skipped_count := len(rows) - len(attribute_rows):
            log_warning(f"{redact_name(table_name)}: skipped {format_count(skipped_count, 'comment line')}.")
        parsed.storage.metadata = self.metadata
        parsed.storage.variables = {
            name: ColumnStorage(comments=[row[index] if index < len(row) else "" for row in attribute_rows])
            for index, name in enumerate(column_names)
        }
        return parsed


class CbioportalStandard(Standard):
    def find_sources(self, path: Path, declared_names: Collection[str]) -> dict[str, Source] | None:
        """Return the clinical, timeline and mutation files of the study directory `path`, or the one that it names."""
        directory = path if path.is_dir() else path.parent
        if not (path.is_dir() or path.suffix == ".txt"):
            return None
        meta_files = {file: _read_meta_file(file) for file in sorted(directory.glob("*meta*.txt")) if file.is_file()}
        meta_files = {file: fields for file, fields in meta_files.items() if _STUDY_ID in fields}
        described = {directory / fields.get("data_filename", ""): fields for fields in meta_files.values()}
        files = sorted(file for file in directory.glob("*") if file.is_file()) if path.is_dir() else [path]
        metadata = {file: described.get(file) or _guess_metadata(file) for file in files}
        metadata = {file: fields for file, fields in metadata.items() if fields.get("datatype") in _DATATYPE_PATTERNS}
        datatypes = {fields["datatype"] for fields in metadata.values()}
        if not datatypes & {_PATIENTS, _SAMPLES}:
            return None
        if _SAMPLES not in datatypes:  # only the sample table says whose a mutation is
            metadata = {file: fields for file, fields in metadata.items() if fields["datatype"] != _MUTATIONS}
        _warn_of_unread_files([file for file in files if file not in metadata and file not in meta_files])
        study = next((fields for fields in meta_files.values() if "datatype" not in fields and "name" in fields), {})
        study_fields = {_STUDY_PREFIX + key: value for key, value in study.items() if key not in _OMITTED_FIELDS}
        sources = {}
        for file, fields in metadata.items():
            fields = {key: value for key, value in fields.items() if key not in _OMITTED_FIELDS}
            reader = _DataFileReader(fields | (study_fields if fields["datatype"] in (_PATIENTS, _SAMPLES) else {}))
            sources[file.stem] = Source([file], f"{file.stem}.txt", reader=reader)
        return sources

    def build_schema(
        self, directory: Path, sources: Mapping[str, Source], frames: Mapping[str, pl.LazyFrame]
    ) -> Schema | None:
        readers = {name: sources[name].reader for name in frames if name in sources}
        datatypes = {
            name: reader.metadata["datatype"] for name, reader in readers.items() if isinstance(reader, _DataFileReader)
        }
        if not datatypes:
            return None
        patients, samples = (
            next((name for name in datatypes if datatypes[name] == datatype), None)
            for datatype in (_PATIENTS, _SAMPLES)
        )
        tables = {
            name: _build_table(name, datatype, frames[name].collect_schema().names(), samples)
            for name, datatype in datatypes.items()
        }
        if samples and any(table.visit for table in tables.values()):  # a sample then has the role of a visit
            tables[samples].visit = _SAMPLE_KEY
            return Schema(patients=patients, visits=samples, tables=tables)
        return Schema(patients=patients, tables=tables)

    def write_table(
        self, cohort: Cohort, table_name: str, format: Format, output_directory: Path
    ) -> list[WrittenTable] | None:
        """Write the data file with its header lines, its meta file, and the case lists if it is the sample table."""
        storage = cohort.schema.get_storage(table_name)
        if format is not TEXT or storage.metadata.get("datatype") not in _DATATYPE_PATTERNS:
            return None
        path = output_directory / (storage.file or "")
        written = write_delimited(cohort, table_name, storage, path, _format_comments(cohort, table_name, storage))
        fields = {key: value for key, value in storage.metadata.items() if not key.startswith(_STUDY_PREFIX)}
        study = {key.removeprefix(_STUDY_PREFIX): value for key, value in storage.metadata.items() if key not in fields}
        if study:
            _write_meta_file(output_directory / "meta_study.txt", study)
        if _STUDY_ID in fields:
            meta_path = path.with_name(f"meta_{path.name.removeprefix('data_')}")
            _write_meta_file(meta_path, fields | {"data_filename": path.name})
            if fields["datatype"] == _SAMPLES and cohort.schema.visits in (None, table_name):
                has_global_list = study.get("add_global_case_list", "").lower() == "true"
                _write_case_lists(cohort, table_name, fields[_STUDY_ID], output_directory, has_global_list)
        return [written]


def _read_meta_file(path: Path) -> dict[str, str]:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_META_FILE_LENGTH)
    except OSError as error:
        raise InputError(Problem(f"cannot read {path.name}: {error.strerror}", "Check its permissions")) from None
    return {key: value.strip() for key, value in re.findall(r"(?m)^(\w+) *:(.*)$", text)}


def _write_meta_file(path: Path, fields: Mapping[str, str]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{key}: {value}\n" for key, value in fields.items()), encoding="utf-8", newline="")


def _guess_metadata(file: Path) -> dict[str, str]:
    datatypes = (name for name, pattern in _DATATYPE_PATTERNS.items() if re.fullmatch(rf"{pattern}\.txt", file.name))
    return {"datatype": next(datatypes, "")}


def _warn_of_unread_files(files: list[Path]) -> None:
    pattern = rf"(?i)\.|readme|licen[cs]e|report\.|{re.escape(PROVENANCE_FILE)}"
    if names := [redact_name(file.name) for file in files if not re.match(pattern, file.name)]:
        log_warning(
            f"Not read, as they are not the study's clinical, timeline or mutation files: {format_list(names, 40)}."
        )


def _build_table(table_name: str, datatype: str, column_names: list[str], sample_table: str | None) -> Table:
    if datatype == _SAMPLES and table_name != sample_table and _SAMPLE_KEY in column_names:  # further attributes
        return Table(key=_PATIENT_KEY if _PATIENT_KEY in column_names else None, visit=_SAMPLE_KEY, kind=None)
    required_names = {_SAMPLES: [_PATIENT_KEY, _SAMPLE_KEY], _MUTATIONS: [_MUTATION_SAMPLE_KEY, _GENE]}
    for name in required_names.get(datatype, [_PATIENT_KEY]):
        if name not in column_names:
            cause = f"a cBioPortal file of the datatype {datatype} needs the column {name}"
            raise InputError(Problem(cause, "Add it, or check the file's header", table_name))
    if datatype == _MUTATIONS:
        columns = {
            name: Column(type="code", system=None) if name in _MUTATION_CODES else Column(drop=True)
            for name in column_names
            if name not in (_MUTATION_SAMPLE_KEY, *_MUTATION_FIELDS)
        }
        return Table(key=None, visit=_MUTATION_SAMPLE_KEY, kind=_GENE, time=None, rank=None, columns=columns)
    if datatype == _SAMPLES:
        return Table(key=_PATIENT_KEY, kind=None, columns={_SAMPLE_KEY: Column(type="key")})
    table = Table(key=_PATIENT_KEY)
    if datatype == _TIMELINE and "START_DATE" in column_names:  # days from diagnosis
        table.time, table.end = "START_DATE", "STOP_DATE" if "STOP_DATE" in column_names else None
        table.columns = {name: Column(type="integer") for name in (table.time, table.end) if name}
    return table


def _format_comments(cohort: Cohort, table_name: str, storage: Storage) -> list[str]:
    """Return the `#` lines. A cell that screening removed becomes the column's name, as the portal needs each."""
    columns = {
        name: [unescape_column_name(name) if cell is None else cell for cell in variable.comments]
        for name, variable in storage.variables.items()
    }
    cells = pl.DataFrame(columns, dict.fromkeys(cohort.schema.tables[table_name].columns, pl.String))
    return ["#" + "\t".join(row) for row in (escape_formulas(cells) if cohort.provenance else cells).rows()]


def _write_case_lists(
    cohort: Cohort, sample_table: str, study_id: str, output_directory: Path, has_global_list: bool
) -> None:
    """Write the lists that the portal requires, each with every sample: the input's lists name real samples."""
    has_mutations = any(storage.metadata.get("datatype") == _MUTATIONS for storage in cohort.schema.storage.values())
    categories = {} if has_global_list else {"all": "all_cases_in_study"}
    categories |= {"sequenced": "all_cases_with_mutation_data"} if has_mutations else {}
    sample_keys = cohort.raw_tables[sample_table].select(_SAMPLE_KEY).drop_nulls().collect().to_series()
    for name, category in categories.items():
        fields = {_STUDY_ID: study_id, "stable_id": f"{study_id}_{name}", "case_list_name": f"Samples: {name}"}
        fields |= {"case_list_description": "Every sample", "case_list_category": category}
        _write_meta_file(
            output_directory / "case_lists" / f"cases_{name}.txt", fields | {"case_list_ids": "\t".join(sample_keys)}
        )
