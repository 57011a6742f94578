"""Tests that run the manual's examples and check its links."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import make_clinic_tables, make_cohort, write_csv_tables
from ruamel.yaml import YAML

import ehrsatz
from ehrsatz.cli import app
from ehrsatz.cohort.schema_yaml import from_yaml
from ehrsatz.conditions import ConditionEvaluator
from ehrsatz.models import MODELS
from ehrsatz.simulation import simulate_registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv_tables(tmp_path / "extract", **make_clinic_tables())
    exec("".join(extract_code_blocks("api.md", "python")), namespace := {})
    assert set(namespace["women"]["patients"]["sex"]) == {"F"}
    assert (tmp_path / "synthetic" / "labs.parquet").exists()


@pytest.mark.parametrize("page", ["data.md", "report.md"])
def test_schema_examples_parse(page):
    (text,) = extract_code_blocks(page, "yaml")
    schema = ehrsatz.Cohort.from_frames(from_yaml(text), **make_clinic_tables()).schema
    assert all(getattr(schema, name) for name in YAML().load(text))


def test_condition_examples_evaluate():
    page_text, registry = (ROOT / "docs" / "registries.md").read_text(encoding="utf-8"), simulate_registry(200)
    examples = [
        example
        for row in re.findall(
            r"^\| [A-Z].*? \| (`.*`) \|$", page_text.partition("## Constraints as rules")[0], re.MULTILINE
        )
        for example in re.findall("`(.*?)`", row)
    ]
    schema = from_yaml(extract_code_blocks("registries.md", "yaml")[0])
    schema.rules |= {text: text for text in examples}
    cohort = ehrsatz.Cohort.from_frames(schema, **registry.raw_tables)
    assert len(ConditionEvaluator(cohort).find_violations(schema.rules)) == len(examples) + 3 > 12


@pytest.mark.parametrize("page", ["data.md", "models.md", "registries.md", "report.md"])
@pytest.mark.slow
def test_shell_examples_run(page, tmp_path, monkeypatch):
    """Run each documented command on a small simulated registry, with `--epochs 1`."""
    monkeypatch.chdir(tmp_path)
    ehrsatz.write(registry := simulate_registry(150), "extract")
    shutil.copy(ROOT / "examples" / "registry.yaml", tmp_path)
    (model := ehrsatz.fit(registry, model="independent", seed=0)).save("model.ehrsatz")
    ehrsatz.write(model.sample(seed=0), "mine")
    lines = [
        shlex.split(line, comments=True) for block in extract_code_blocks(page, "sh") for line in block.splitlines()
    ]
    commands = [arguments[1:] for arguments in lines if arguments[0] == "ehrsatz" and "tcga-coad/" not in arguments]
    assert commands
    for arguments in commands:
        fast_options = ["--epochs", "1", "--seed", "0"] if arguments[0] in ("fit", "synthesize", "compare") else []
        app([*arguments, *fast_options, "--force"], standalone_mode=False)
        assert Path(arguments[arguments.index("-o") + 1]).exists()


def test_compare_accepts_externally_registered_model(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setitem(MODELS, "mixture", "")  # makes monkeypatch remove the entry at teardown
    importlib.import_module("mixture")
    comparison = ehrsatz.compare(make_cohort(**make_clinic_tables()), ["mixture"], seed=0)
    assert comparison.models["mixture"].results.patients["synthetic"] == 96


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for relative_path, _, anchor in (
        url.partition("#") for url in re.findall(r"\]\((?!http)(.+?)\)", page.read_text("utf-8"))
    ):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
