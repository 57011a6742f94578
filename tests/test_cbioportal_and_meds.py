"""Tests of cBioPortal studies and MEDS datasets, on small invented ones."""

import json
from datetime import datetime, timedelta

import meds
import polars as pl
import pyarrow.parquet as pq
import pytest

import ehrsatz

PATIENT_HEADER = (
    "#Patient\tSex\tSurvival\n#Identifier\tSex\t{}\n#STRING\tSTRING\tNUMBER\n#1\t1\t1\nPATIENT_ID\tSEX\tOS_MONTHS\n"
)
SAMPLE_HEADER = "#Patient\tSample\tType\n#Patient\tSample\tType\n#STRING\tSTRING\tSTRING\n#1\t1\t1\n"


def write_study(directory, rng):
    patients = [f"AB-{4000 + index}" for index in range(80)]
    samples = [(key, f"{key}-0{number}") for index, key in enumerate(patients) for number in range(1, 2 + index % 2)]
    files = {
        "clinical_patient": (
            "PATIENT_ATTRIBUTES",
            PATIENT_HEADER.format("As counted by Dr. Margaret Okafor"),
            [(key, rng.choice(["Male", "Female"]), f"{rng.uniform(20, 90):.1f}") for key in patients],
        ),
        "clinical_sample": (
            "SAMPLE_ATTRIBUTES",
            SAMPLE_HEADER + "PATIENT_ID\tSAMPLE_ID\tSAMPLE_TYPE\n",
            [(*keys, rng.choice(["Primary", "Metastasis"])) for keys in samples],
        ),
        "timeline_treatment": (
            "TIMELINE",
            "PATIENT_ID\tSTART_DATE\tSTOP_DATE\tEVENT_TYPE\n",
            [(key, rng.integers(0, 99), rng.integers(100, 199), "TREATMENT") for key in patients * 2],
        ),
        "mutations": (
            "MAF",
            "#version 2.4\nHugo_Symbol\tStart_Position\tVariant_Classification\tTumor_Sample_Barcode\n",
            [(rng.choice(["TP53", "KRAS"]), rng.integers(10**8), "Missense_Mutation", key) for _, key in samples * 2],
        ),
        "mrna": ("CONTINUOUS", "\t".join(["Hugo_Symbol", *(key for _, key in samples)]) + "\n", []),
    }
    directory.mkdir()
    for name, (datatype, header, rows) in files.items():
        (directory / f"data_{name}.txt").write_text(header + "".join("\t".join(map(str, row)) + "\n" for row in rows))
        (directory / f"meta_{name}.txt").write_text(
            f"cancer_study_identifier: lung_2020\ndatatype: {datatype}\ndata_filename: data_{name}.txt\n"
        )
    (directory / "meta_study.txt").write_text(
        "cancer_study_identifier: lung_2020\nname: Lung cancer\ndescription: Ask m.okafor@example.org\n"
    )
    return directory


def test_cbioportal_study_round_trips_with_screened_headers_and_meta_files(tmp_path, rng, caplog):
    study, output = write_study(tmp_path / "study", rng), tmp_path / "out"
    ehrsatz.synthesize(ehrsatz.read(study), output, model="independent", report=False, seed=0)
    texts = {file.name: file.read_text() for file in output.rglob("*.txt")}
    expected_names = {file.name for file in study.iterdir() if "mrna" not in file.name}
    assert set(texts) == expected_names | {"cases_all.txt", "cases_sequenced.txt"}
    assert "data_mrna.txt" in caplog.text
    assert texts["data_clinical_patient.txt"].startswith(PATIENT_HEADER.format("OS_MONTHS"))
    assert texts["data_clinical_sample.txt"].startswith(SAMPLE_HEADER)
    assert texts["meta_mutations.txt"] == (study / "meta_mutations.txt").read_text()
    assert texts["meta_study.txt"] == "cancer_study_identifier: lung_2020\nname: Lung cancer\ndescription: removed\n"

    synthetic = ehrsatz.read(output)
    samples, mutations = synthetic["data_clinical_sample"], synthetic["data_mutations"]
    assert samples["SAMPLE_ID"].is_unique().all()
    assert set(samples["PATIENT_ID"]) <= set(synthetic["data_clinical_patient"]["PATIENT_ID"])
    assert set(mutations["Tumor_Sample_Barcode"]) <= set(samples["SAMPLE_ID"])
    assert set(texts["cases_all.txt"].split("case_list_ids: ")[1].split()) == set(samples["SAMPLE_ID"])
    assert (set(mutations["Hugo_Symbol"]), mutations["Start_Position"].count()) == ({"TP53", "KRAS"}, 0)


@pytest.mark.parametrize(("version", "key"), [("0.3.0", "patient_id"), ("0.4.1", "subject_id")])
def test_meds_output_validates_with_current_release(tmp_path, rng, version, key):
    rows = []
    for subject in range(60):
        start = datetime(2020, 1, 1) + timedelta(days=int(rng.integers(500)))
        rows += [(subject, None, f"SEX//{'FM'[subject % 2]}", None), (subject, start, "MEDS_BIRTH", None)]
        rows += [(subject, start + timedelta(days=day), "LAB//HB", round(rng.normal(13), 1)) for day in (9, 20)]
    events = pl.DataFrame(rows, [key, "time", "code", "numeric_value"], orient="row")
    for file, shard in {"data/train/a.parquet": events[:120], "data/tuning/a.parquet": events[120:]}.items():
        shard.write_parquet(tmp_path / "real" / file, mkdir=True)
    (metadata_directory := tmp_path / "real" / "metadata").mkdir()
    (metadata_directory / "dataset.json").write_text(json.dumps({"meds_version": version}))
    if key == "subject_id":
        codes = {"code": ["LAB//HB", "SEX//F", "SEX//M"], "description": ["Haemoglobin", "Female", "Male"]}
        pl.DataFrame(codes).write_parquet(metadata_directory / "codes.parquet")

    output = tmp_path / "out"
    ehrsatz.synthesize(ehrsatz.read(tmp_path / "real"), output, model="independent", report=False, seed=0)
    shards = [pq.read_table(file) for file in (output / meds.data_subdirectory).rglob("*.parquet")]
    for shard in shards:
        meds.DataSchema.validate(shard)
    meds.CodeMetadataSchema.validate(codes := pq.read_table(output / meds.code_metadata_filepath))
    meds.SubjectSplitSchema.validate(pq.read_table(output / meds.subject_splits_filepath))
    meds.DatasetMetadataSchema.validate(json.loads((output / meds.dataset_metadata_filepath).read_text()))
    assert set(codes["code"].to_pylist()) == {code for shard in shards for code in shard["code"].to_pylist()}
