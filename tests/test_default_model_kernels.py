"""Tests of the default model's compiled kernels against its specification in plain PyTorch."""

import numpy as np
import polars as pl
import pytest
import torch
from helpers import make_clinic_tables, make_cohort

import ehrsatz
from ehrsatz.arrays.token_sequences import tokenize_records
from ehrsatz.models.autoregressive.logit_workspace import create_workspace
from ehrsatz.models.autoregressive.reference import ReferenceModel
from ehrsatz.models.autoregressive.scoring import compute_losses
from ehrsatz.models.autoregressive.teacher_forcing import split_into_windows
from ehrsatz.simulation import simulate_registry
from ehrsatz.statistics import compute_statistics


def make_periodic_cohort():
    """Return hourly series that start before time 0, a test that copies another, and a row at time 0."""
    rng, patient_count, hour_count = np.random.default_rng(0), 80, 12
    times = rng.integers(-200, -100, (patient_count, 1)) + 60 * np.arange(hour_count)
    pulse = pl.DataFrame({"id": np.arange(patient_count).repeat(hour_count), "time": times.ravel(), "test": "pulse"})
    pulse = pulse.with_columns(value=rng.normal(80, 10, len(pulse)).round())
    copies = pulse.filter(rng.random(len(pulse)) < 0.4).with_columns(pl.col("time") + 7, test=pl.lit("heart_rate"))
    admissions = pulse.unique("id", maintain_order=True).with_columns(time=pl.col("time") * 0, test=pl.lit("weight"))
    return make_cohort(patients={"id": np.arange(patient_count)}, series=pl.concat([pulse, copies, admissions]))


COHORT_FACTORIES = {
    "calendar": lambda: simulate_registry(150),
    "ranked_codes": lambda: make_cohort(**make_clinic_tables()),
    "periodic": make_periodic_cohort,
}


@pytest.fixture(scope="module", params=COHORT_FACTORIES)
def model_and_sequences(request):
    cohort = COHORT_FACTORIES[request.param]()
    generator = ehrsatz.fit(cohort, seed=0, epochs=2).generator
    _, (records,) = compute_statistics(cohort, min_patients=11, rng=np.random.default_rng(0))
    network = generator._network.requires_grad_()
    for dropout in network.dense.dropouts:
        dropout.rate = 0
    with torch.no_grad():  # after two epochs the biases are still near 0, where a wrong scale would not show
        for bias in (network.token_bias, network.history_bias, network.pair_bias, network.event_time_bias):
            bias += 0.05 * torch.randn(bias.shape, generator=torch.Generator().manual_seed(0))
    sequences = tokenize_records(records, generator._vocabulary).select_patients(np.arange(3))
    return ReferenceModel(network, create_workspace(network.vocab, generator.census)), sequences


def test_loss_is_independent_of_window_length(model_and_sequences):
    model, sequences = model_and_sequences
    short, long = (
        compute_losses(model.network, model.workspace, (sequences, split_into_windows(sequences, length)), 1.0)[0]
        for length in (2, 1000)
    )
    np.testing.assert_allclose(short, long, atol=1e-3)


def test_losses_and_gradients_match_reference(model_and_sequences):
    model, sequences = model_and_sequences
    batch = sequences, split_into_windows(sequences, 20)
    losses, gradients = compute_losses(model.network, model.workspace, batch, 1.0, dropout_offset=0.5)
    expected_losses, penalty = model.compute_losses(batch, 1.0)
    np.testing.assert_allclose(losses, expected_losses.detach(), atol=1e-3)
    parameters = dict(model.network.named_parameters())
    expected_gradients = torch.autograd.grad(expected_losses.sum() + penalty, parameters, materialize_grads=True)
    for (name, expected), gradient in zip(expected_gradients.items(), gradients, strict=True):
        actual = torch.zeros_like(expected) if gradient is None else gradient
        torch.testing.assert_close(
            actual, expected, atol=1e-3, rtol=1e-3, msg=lambda text, name=name: f"{name}: {text}"
        )
