"""Tests of medGAN, medWGAN and medBGAN: agreement with the reference equations, fitting and sampling."""

from copy import deepcopy

import numpy as np
import plain_medgan
import polars as pl
import pytest
import torch
from helpers import fit_and_sample, make_clinic_tables, make_cohort, run_cli
from scipy import sparse

import ehrsatz
from ehrsatz.models import load_generator_class
from ehrsatz.models.medgan.batches import SparseRows
from ehrsatz.models.medgan.networks import Discriminator, Encoder, GeneratorNetwork
from ehrsatz.models.medgan.settings import MedGANSettings
from ehrsatz.models.medgan.training import compute_critic_loss, compute_reconstruction_loss
from ehrsatz.training import layers

GAN_MODEL_NAMES = ["medgan", "medwgan", "medbgan"]
FAST_SETTINGS = {"pretrain_epochs": 2, "refresh_batches": 5}


@pytest.fixture(params=["binary", "count"])
def networks_and_batch(request, rng):
    torch.manual_seed(0)
    settings = MedGANSettings(data=request.param, latent=8, critic_widths=[12, 6])
    counts = rng.poisson(0.4, (32, 20)).clip(max=1 if request.param == "binary" else None).astype(float)
    counts[0], counts[:, -1] = 0, 0
    networks = [network(20, settings).double() for network in (Encoder, GeneratorNetwork, Discriminator)]
    for parameter in (parameter for network in networks for parameter in network.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)  # zero-initialized biases would mask bias errors
    return (
        settings,
        *networks,
        SparseRows.from_csr(sparse.csr_array(counts), "cpu", torch.float64),
        torch.tensor(counts),
    )


def assert_losses_and_gradients_close(fast_loss, reference_loss, *networks):
    parameters = [parameter for network in networks for parameter in network.parameters()]
    fast_gradients, reference_gradients = (
        torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
        for loss in (fast_loss, reference_loss)
    )
    assert any(gradient.abs().max() > 1e-3 for gradient in reference_gradients)
    torch.testing.assert_close(
        (fast_loss, *fast_gradients), (reference_loss, *reference_gradients), rtol=1e-7, atol=1e-9
    )


def test_autoencoder_loss_and_gradients_match_reference(networks_and_batch):
    settings, encoder, generator, _, rows, dense = networks_and_batch
    assert_losses_and_gradients_close(
        compute_reconstruction_loss(encoder, generator, rows, settings),
        plain_medgan.compute_reconstruction_loss(encoder, generator, dense),
        encoder,
        generator,
    )


@pytest.mark.parametrize("model_name", GAN_MODEL_NAMES)
def test_adversarial_losses_and_gradients_match_reference(model_name, networks_and_batch):
    _, _, generator, critic, rows, dense = networks_and_batch
    loss, noise, epsilon = load_generator_class(model_name).loss, torch.randn(32, 8).double(), torch.rand(32).double()
    fake = generator.eval()(noise).detach()
    assert_losses_and_gradients_close(
        compute_critic_loss(critic, loss, rows, fake, epsilon, 10),
        plain_medgan.compute_critic_loss(model_name, critic, dense, fake, epsilon),
        critic,
    )
    reference_loss = plain_medgan.compute_generator_loss(
        model_name, critic, plain_medgan.generate_samples(generator.train(), noise)
    )
    assert_losses_and_gradients_close(loss.compute_generator_loss(critic(generator(noise))), reference_loss, generator)


def test_bfloat16_matmul_is_close_to_float32(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(layers, "_has_bfloat16", lambda: True)
    inputs, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((300, 200), (200, 100), (100,)))
    results = []
    for linear_function in (layers.apply_linear, torch.nn.functional.linear):
        result = linear_function(inputs, weight.T, bias)
        results.append([result, *torch.autograd.grad((result**2).sum(), (inputs, weight, bias))])
    assert all(
        0 < (actual - expected).norm() < 0.01 * expected.norm() for actual, expected in zip(*results, strict=True)
    )


def test_default_settings_match_papers():
    settings = MedGANSettings()
    assert (settings.pretrain_epochs, settings.pretrain_batch, settings.batch, settings.l2) == (100, 100, 1000, 1e-3)
    assert [load_generator_class(name).loss.critic_steps for name in GAN_MODEL_NAMES] == [2, 2, 5]


def make_two_cluster_cohort(rng, repeat_count=1):
    """Build a cohort in which half have codes A and B, and half C and D. B and D occur `repeat_count` times."""
    in_first_cluster = rng.random(400) < 0.5
    codes = np.where(in_first_cluster[:, None], ["A", *["B"] * repeat_count], ["C", *["D"] * repeat_count])
    events = {"id": np.arange(400).repeat(1 + repeat_count), "code": codes.ravel()}
    return make_cohort(patients={"id": np.arange(400), "sex": np.where(in_first_cluster, "F", "M")}, diagnoses=events)


def test_medwgan_learns_code_co_occurrence(rng):
    synthetic = fit_and_sample(
        make_two_cluster_cohort(rng), model="medwgan", epochs=300, settings={"refresh_batches": 300, "latent": 32}
    )
    records = (
        synthetic["diagnoses"]
        .join(synthetic["patients"], on="id")
        .group_by("id", "sex")
        .agg(pl.col("code").sort().str.join())
    )
    fractions = dict(
        records.select(pl.col("sex") + pl.col("code")).to_series().value_counts(normalize=True).iter_rows()
    )
    assert min(fractions["FAB"], fractions["MCD"]) > 0.3


def test_count_mode_is_inferred_and_can_be_overridden(rng, caplog):
    cohort, options = make_two_cluster_cohort(rng, repeat_count=3), {"model": "medwgan", "epochs": 150}
    count_sample = fit_and_sample(cohort, **options, settings={"refresh_batches": 300, "latent": 32})["diagnoses"]
    binary_sample = fit_and_sample(cohort, **options, settings=FAST_SETTINGS | {"data": "binary", "latent": 8})[
        "diagnoses"
    ]
    assert count_sample.group_by("id", "code").len()["len"].max() >= 3
    assert binary_sample.is_unique().all()
    assert "counts once" in caplog.text


def test_unmodeled_columns_are_logged_before_training_and_sampled_as_null(caplog, monkeypatch):
    log_snapshots, original_step = [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: (log_snapshots.append(caplog.text), original_step(self)))
    synthetic = fit_and_sample(make_cohort(**make_clinic_tables()), model="medgan", epochs=1, settings=FAST_SETTINGS)
    assert all(
        name in log_snapshots[0] for name in ("every time", "patients.age", "labs.value", "does not learn ranks")
    )
    assert [synthetic["labs"][column].count() for column in ("time", "value")] == [0, 0]
    assert synthetic["patients"]["sex"].null_count() == 0


def test_fit_rejects_cohort_without_codes(rng):
    with pytest.raises(ehrsatz.InputError, match="Use the default model"):
        fit_and_sample(make_cohort(patients={"id": np.arange(99), "age": rng.integers(0, 99, 99)}), model="medgan")


def test_invalid_settings_are_named_in_error():
    with pytest.raises(ehrsatz.InputError, match=r"(?s)medgan's batch.*has no speed"):
        fit_and_sample(make_cohort(**make_clinic_tables()), model="medgan", settings={"speed": 1, "batch": "many"})


def test_training_metrics_are_logged_and_plotted(rng, tmp_path):
    model = ehrsatz.fit(make_two_cluster_cohort(rng), model="medbgan", seed=0, epochs=20, settings=FAST_SETTINGS)
    pretraining_history, adversarial_history = model.metadata.history.values()
    assert set(pretraining_history[0]) == {"epoch", "fitting_loss", "validation_loss"}
    assert set(adversarial_history[0]) == {
        "epoch",
        "discriminator_loss",
        "generator_loss",
        "validation_accuracy",
        "validation_auc",
    }
    assert [
        entry["epoch"] for entry in adversarial_history if {"mean_correlation", "non_zero_columns"} <= entry.keys()
    ] == [10, 20]
    model.save(tmp_path / "model")
    assert "non zero columns" in run_cli("inspect", tmp_path / "model", "--plots", tmp_path / "plots").stdout
    assert (tmp_path / "plots" / "report.html").read_text().count("<polyline") == 9


def test_fit_restores_weights_of_best_epoch(rng):
    cohort, options = (
        make_two_cluster_cohort(rng),
        {"model": "medgan", "seed": 0, "settings": FAST_SETTINGS | {"monitor_every": 2}},
    )
    full_model = ehrsatz.fit(cohort, epochs=60, **deepcopy(options))
    best_entry = min(
        (entry for entry in full_model.metadata.history["GAN"] if "score" in entry), key=lambda entry: entry["score"]
    )
    assert best_entry["epoch"] < 60
    best_epoch_model = ehrsatz.fit(cohort, epochs=int(best_entry["epoch"]), **options)
    np.testing.assert_equal(full_model.generator.weights, best_epoch_model.generator.weights)
