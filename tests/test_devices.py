"""Tests of device selection and the CUDA path. Tests that require a GPU are skipped without one."""

import numpy as np
import polars as pl
import pytest
import torch
from helpers import make_clinic_tables, make_cohort
from scipy import sparse

import ehrsatz
from ehrsatz.models import MODELS
from ehrsatz.models.medgan.batches import DeviceMatrix
from ehrsatz.models.recurrent import GRU
from ehrsatz.training import checkpoints, cuda_graphs

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch.cuda.is_available() is False")
MEDGAN_SETTINGS = {"pretrain_epochs": 4, "refresh_batches": 5, "batch": 50}


def make_complete_series(patient_count=120, step_count=6):
    ids = np.repeat(np.arange(patient_count), step_count)
    pulse = np.random.default_rng(0).normal(80, 10, len(ids)).round()
    vitals = {"id": ids, "hour": np.tile(np.arange(step_count), patient_count), "pulse": pulse}
    return {"patients": pl.DataFrame({"id": np.arange(patient_count)}), "vitals": pl.DataFrame(vitals)}


def fit_small_model(model_name, tables, device, **options):
    settings = MEDGAN_SETTINGS if model_name.startswith("med") else {}
    return ehrsatz.fit(
        make_cohort(**tables), model=model_name, seed=0, epochs=6, device=device, settings=settings, **options
    )


def test_device_matrix_gathers_the_requested_rows(rng):
    counts = rng.poisson(0.4, (30, 12)).astype(np.float32)
    counts[[0, -1]] = 0
    patient_indices = torch.tensor([29, 0, 7, 7, 28])
    rows = DeviceMatrix(sparse.csr_array(counts), torch.device("cpu")).gather_rows(patient_indices)
    np.testing.assert_array_equal(rows.dense(), counts[patient_indices])


def test_sample_rejects_an_unavailable_device():
    model = ehrsatz.fit(make_cohort(**make_clinic_tables()), model="independent", seed=0)
    with pytest.raises(ehrsatz.InputError, match="'cuda:99' is not available"):
        model.sample(device="cuda:99")


@requires_cuda
@pytest.mark.parametrize("training_device", ["cpu", "cuda"])
@pytest.mark.parametrize("model_name", MODELS)
def test_saved_model_samples_on_either_device(model_name, training_device, tmp_path):
    fit_small_model(model_name, make_clinic_tables(), training_device).save(tmp_path / "model")
    model = ehrsatz.load(tmp_path / "model")
    cpu_sample, cuda_sample = (model.sample(200, seed=0, device=device)["patients"] for device in ("cpu", "cuda"))
    assert len(cpu_sample) == len(cuda_sample) == 200
    assert (cpu_sample["sex"] == cuda_sample["sex"]).mean() > 0.9


@requires_cuda
@pytest.mark.parametrize(
    ("model_name", "make_tables"),
    [("medwgan", make_clinic_tables), ("rtsgan", make_clinic_tables), ("rtsgan", make_complete_series)],
)
def test_graph_replay_matches_eager_training(model_name, make_tables, monkeypatch):
    graph_history = fit_small_model(model_name, make_tables(), "cuda").metadata.history
    monkeypatch.setattr(cuda_graphs, "WARMUP_STEPS", 10**9)
    eager_history = fit_small_model(model_name, make_tables(), "cuda").metadata.history
    for phase, epochs in eager_history.items():
        losses = {name: value for name, value in epochs[-1].items() if name.endswith("loss")}
        assert losses
        assert {name: graph_history[phase][-1][name] for name in losses} == pytest.approx(losses, rel=0.02, abs=1e-3)


@requires_cuda
@pytest.mark.parametrize(("first_device", "second_device"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("model_name", ["autoregressive", "medwgan", "rtsgan"])
def test_checkpoint_resumes_on_either_device(model_name, first_device, second_device, tmp_path, monkeypatch):
    save_checkpoint, saved_positions = checkpoints.save, []

    def save_then_interrupt(path, position, components):
        save_checkpoint(path, position, components)
        saved_positions.append(position)
        if len(saved_positions) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "save", save_then_interrupt)
    options = {"checkpoints": tmp_path / "checkpoints", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        fit_small_model(model_name, make_clinic_tables(), first_device, **options)
    model = fit_small_model(model_name, make_clinic_tables(), second_device, **options)
    assert saved_positions[1]["epoch"] > saved_positions[0]["epoch"]
    assert saved_positions[1]["log"][0] == saved_positions[0]["log"][0]
    assert all(np.isfinite(array).all() for array in model.generator.weights.values())


@requires_cuda
def test_cudnn_gru_matches_cpu_gru():
    torch.manual_seed(0)
    gru, inputs, results = GRU(5, 8, 2).double(), torch.randn(7, 3, 5).double(), []
    for device in ("cpu", "cuda"):
        outputs = gru.to(device)(inputs.to(device))[-1]
        gradients = torch.autograd.grad(outputs.square().sum(), list(gru.parameters()))
        results.append([tensor.detach().cpu() for tensor in (outputs, *gradients)])
    torch.testing.assert_close(*results)
