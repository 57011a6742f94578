"""Test RTSGAN against its reference equations, and on inputs for which the authors' implementation fails."""

from collections import Counter

import numpy as np
import plain_rtsgan as reference
import polars as pl
import pytest
import torch
from helpers import make_clinic_tables, make_cohort

import ehrsatz
from ehrsatz.arrays.grid import Grid
from ehrsatz.models.rtsgan.gan import LatentCritic
from ehrsatz.statistics import compute_statistics
from ehrsatz.training.trainer import use_torch_seed

SMALL_SETTINGS = {"width": 8, "gan_steps": 2}


def make_incomplete_tables():
    tables, rng = make_clinic_tables(150), np.random.default_rng(1)
    tables["patients"] = tables["patients"].with_columns(
        age=pl.when(pl.col("id") % 4 > 0).then("age"), ward=rng.choice(list("abc"), 150)
    )
    tables["labs"] = tables["labs"].with_columns(
        value=pl.when(pl.col("time") % 7 > 0).then("value"), tube=rng.choice(list("xyz"), len(tables["labs"]))
    )
    tables["diagnoses"] = tables["diagnoses"].filter(pl.col("id") % 2 > 0)
    tables["labs"] = tables["labs"].filter(pl.col("id") % 10 > 0)
    return tables


def make_complete_tables(patient_count=150):
    """Build hourly series of 4 or 6 steps without missing values, with a constant baseline pulse per patient."""
    rng = np.random.default_rng(0)
    baseline = np.repeat(rng.normal(80, 10, patient_count), 6)
    vitals = {"id": np.repeat(np.arange(patient_count), 6), "hour": np.tile(np.arange(6), patient_count)}
    vitals |= {
        "pulse": (baseline + rng.normal(0, 1, len(baseline))).round(),
        "rhythm": np.array(list("abc"))[np.digitize(baseline, [72, 88])],
    }
    patients = {"id": np.arange(patient_count), "sex": rng.choice(["F", "M"], patient_count)}
    return {"patients": patients, "vitals": pl.DataFrame(vitals).filter((pl.col("hour") < 4) | (pl.col("id") % 2 > 0))}


def fit_rtsgan(tables, epochs=1, **settings):
    return ehrsatz.fit(make_cohort(**tables), model="rtsgan", seed=0, epochs=epochs, settings=SMALL_SETTINGS | settings)


def make_autoencoder_and_batch(tables):
    autoencoder = fit_rtsgan(tables).generator._networks[0].double()
    _, (records,) = compute_statistics(make_cohort(**tables), min_patients=11, rng=np.random.default_rng(0))
    return autoencoder, autoencoder.build_batch(autoencoder.grid.encode_records(records), np.arange(40))


def assert_loss_and_gradients_close(network, actual_loss, expected_loss):
    torch.testing.assert_close(actual_loss, expected_loss)
    gradients = (
        torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
        for loss in (actual_loss, expected_loss)
    )
    torch.testing.assert_close(*gradients)


def test_incomplete_series_loss_and_gradients_match_reference():
    autoencoder, batch = make_autoencoder_and_batch(make_incomplete_tables())
    assert batch.lengths.min() == 0
    assert_loss_and_gradients_close(
        autoencoder, autoencoder.compute_loss(batch), reference.compute_incomplete_series_loss(autoencoder, batch)
    )


def test_complete_series_loss_and_gradients_match_reference():
    autoencoder, batch = make_autoencoder_and_batch(make_complete_tables())
    with use_torch_seed(0):
        teacher_forcing_mask = torch.rand(6) < 0.5
    with use_torch_seed(0):
        assert_loss_and_gradients_close(
            autoencoder,
            autoencoder.compute_loss(batch),
            reference.compute_complete_series_loss(autoencoder, batch, teacher_forcing_mask),
        )
    assert 0 < teacher_forcing_mask.sum() < 6


def test_critic_loss_and_gradients_match_reference():
    with use_torch_seed(0):
        critic, (real, fake), interpolation_weights = (
            LatentCritic(12).double(),
            torch.randn(2, 9, 12).double(),
            torch.rand(9).double(),
        )
    assert_loss_and_gradients_close(
        critic,
        critic.compute_loss(real, fake, interpolation_weights, 10),
        reference.compute_critic_loss(critic, real, fake, interpolation_weights),
    )


@torch.no_grad()
def test_decoder_inputs_match_between_sampling_and_training():
    """The authors' sampler updates the previous values a step early, and feeds back soft masks."""
    autoencoder, batch = make_autoencoder_and_batch(make_incomplete_tables())
    autoencoder.missing_rates.fill_(0.5)
    captured_inputs, grid = {"embedding": [], "decay": []}, autoencoder.grid
    latent = autoencoder.encode(batch)
    for name, inputs in captured_inputs.items():
        getattr(autoencoder, name).register_forward_pre_hook(
            lambda _, arguments, inputs=inputs: inputs.append(arguments[0])
        )
    steps = [step for _, step in zip(range(6), autoencoder.unroll(latent, batch.statics), strict=False)]
    values = np.array(
        [
            grid.value_columns.encode_dense(step.value_ids * step.masks[:, grid.feature_mask_index].numpy())
            for step in steps
        ]
    )
    masks, times = (torch.stack([getattr(step, name) for step in steps]).double() for name in ("masks", "time"))
    autoencoder.compute_loss(
        batch._replace(values=torch.tensor(values).double(), masks=masks, times=times, lengths=batch.lengths * 0 + 6)
    )
    torch.testing.assert_close(torch.stack(captured_inputs["embedding"][1:6]), captured_inputs["embedding"][6][:5])
    torch.testing.assert_close(torch.stack(captured_inputs["decay"][:6]), captured_inputs["decay"][6])


def test_grid_round_trips_records():
    statistics, (records,) = compute_statistics(
        make_cohort(**make_incomplete_tables()), min_patients=1, rng=np.random.default_rng(0)
    )
    grid = Grid(statistics.encoding.layout.model_copy(update={"end_feature": None}), statistics.tokens, 100)
    series = grid.encode_records(records)
    values, masks, times = (array.swapaxes(0, 1) for array in grid.build_dense_batch(series, np.arange(150)))
    is_valid_step = np.arange(times.shape[1]) < series.lengths[:, None]
    steps = (
        is_valid_step.nonzero()[0],
        times[is_valid_step],
        masks[is_valid_step] > 0,
        grid.value_columns.decode(values[is_valid_step]),
    )
    decoded = grid.decode_records(series.static_value_ids, steps, np.random.default_rng(0), Counter())
    order = np.lexsort((records.event_type, np.nan_to_num(records.time, nan=-1), records.patient_index))
    for name in ("patient_index", "time", "event_type"):
        np.testing.assert_array_equal(getattr(decoded, name), getattr(records, name)[order])
    np.testing.assert_array_equal(decoded.value_ids, records.value_ids)


def test_series_variant_is_inferred_from_data():
    assert [
        fit_rtsgan(tables).generator.settings["series"] for tables in (make_complete_tables(), make_incomplete_tables())
    ] == ["complete", "missing"]
    with pytest.raises(ehrsatz.InputError, match="has gaps or uneven times"):
        fit_rtsgan(make_incomplete_tables(), series="complete")


@pytest.mark.parametrize(
    "tables", [make_complete_tables(), {"patients": make_clinic_tables()["patients"]}], ids=["no gaps", "no series"]
)
def test_missing_variant_fits_data_without_missing_values(tables):
    model = fit_rtsgan(tables, series="missing")
    assert np.isfinite(model.metadata.history["Autoencoder"][-1]["loss"])
    assert len(model.sample(7)) == 7


def test_long_series_is_downsampled_with_warning(caplog):
    vitals = fit_rtsgan(make_complete_tables(), longest=4).sample(seed=0)["vitals"]
    assert "coarser time grid" in caplog.text
    assert vitals["id"].value_counts()["count"].max() <= 4


def test_times_after_follow_up_are_repaired_and_counted(caplog):
    synthetic = fit_rtsgan(make_clinic_tables()).sample(seed=0)
    assert synthetic.provenance["repaired"]["times that passed the end"] > 0
    assert "Repaired" in caplog.text


def test_complete_series_autocorrelation_and_moments_are_learned():
    settings = {"width": 16, "gan_steps": 400, "gan_batch": 128, "gan_rate": 1e-3, "rate": 1e-2, "critic_steps": 3}
    vitals = fit_rtsgan(make_complete_tables(256), epochs=100, **settings).sample(seed=0)["vitals"]
    first_step, fourth_step = (vitals.filter(hour=hour) for hour in (0, 3))
    assert first_step.join(fourth_step, on="id").select(pl.corr("pulse", "pulse_right")).item() > 0.8
    assert first_step["pulse"].mean() == pytest.approx(80, abs=4)
    assert first_step["pulse"].std() == pytest.approx(10, abs=4)
