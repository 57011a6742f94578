"""Measure the speedup of the optimized implementations over dense reference ones, timing each pair in one run.

Usage: ratios.py CODES SERIES      a benchmark of codes and one of timed events, each with train/ and holdout/
"""

import logging
import sys
from pathlib import Path

import numpy as np
import torch
from measuring import time_call
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import ehrsatz
from ehrsatz.evaluation.metrics import compute_f1
from ehrsatz.evaluation.utility.codes import predict_codes
from ehrsatz.inference.matrix import extract_matrix_entries
from ehrsatz.models import load_generator_class
from ehrsatz.models.medgan.networks import Discriminator, GeneratorNetwork
from ehrsatz.models.medgan.settings import MedGANSettings
from ehrsatz.models.medgan.training import AdversarialPhase
from ehrsatz.models.rtsgan.settings import RTSGANSettings
from ehrsatz.models.rtsgan.training import ReconstructionPhase
from ehrsatz.statistics import compute_statistics
from ehrsatz.training import layers
from ehrsatz.training.trainer import use_torch_seed

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import plain_medgan


def read_sparse_matrix(directory, codes=None):
    cohort = ehrsatz.to_matrix(ehrsatz.read(directory))
    matrix_spec = cohort.schema.matrix
    (row_indices, column_indices, counts), codes = (
        extract_matrix_entries(cohort, matrix_spec),
        codes or matrix_spec.codes,
    )
    code_indices = np.array([codes.index(code) if code in codes else -1 for code in matrix_spec.codes])[column_indices]
    return sparse.csr_array(
        (counts[code_indices >= 0], (row_indices[code_indices >= 0], code_indices[code_indices >= 0])),
        (len(cohort), len(codes)),
        np.float32,
    ), codes


def time_gan_epochs(matrix, model_name):
    """Return the seconds per epoch (minimum of three runs): optimized, optimized without bfloat16, and reference."""
    settings, rng, dense = MedGANSettings(data="binary"), np.random.default_rng(0), torch.from_numpy(matrix.toarray())
    generator, critic = GeneratorNetwork(matrix.shape[1], settings), Discriminator(matrix.shape[1], settings)
    phase = AdversarialPhase(critic, load_generator_class(model_name).loss, generator, matrix, matrix, settings)
    phase.start_epoch(rng)

    def run_optimized_epoch():
        for step_index in range(phase.steps_per_epoch):
            phase.step(step_index, 0)

    def apply_gradient_step(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def run_reference_epoch():
        for _ in range(phase.steps_per_epoch):
            critic.requires_grad_(True)
            for _ in range(phase.loss.critic_steps):
                with torch.no_grad():
                    fake = plain_medgan.generate_samples(generator.eval(), generator.sample_noise(1000))
                real = dense[rng.choice(len(dense), 1000, replace=False)]
                apply_gradient_step(
                    plain_medgan.compute_critic_loss(model_name, critic, real, fake, torch.rand(1000)),
                    phase.critic_optimizer,
                )
            critic.requires_grad_(False)
            apply_gradient_step(
                plain_medgan.compute_generator_loss(
                    model_name, critic, plain_medgan.generate_samples(generator.train(), generator.sample_noise(1000))
                ),
                phase.generator_optimizer,
            )

    def run_float32_epoch():
        original_threshold, layers.MIN_BFLOAT16_MULTIPLICATIONS = layers.MIN_BFLOAT16_MULTIPLICATIONS, np.inf
        run_optimized_epoch()
        layers.MIN_BFLOAT16_MULTIPLICATIONS = original_threshold

    return np.min(
        [
            [time_call(run_epoch)[0] for run_epoch in (run_optimized_epoch, run_float32_epoch, run_reference_epoch)]
            for _ in range(3)
        ],
        axis=0,
    )


def benchmark_logistic_regressions(train, holdout):
    targets = np.argsort(-train.sum(0), kind="stable")[:800:20]
    train_matrix, holdout_matrix = train.toarray().astype(float), holdout.toarray().astype(float)

    def compute_reference_f1(target):
        model = LogisticRegression().fit(np.delete(train_matrix, target, 1), train_matrix[:, target] > 0)
        return compute_f1(holdout_matrix[:, target] > 0, model.predict(np.delete(holdout_matrix, target, 1)))

    (optimized_seconds, optimized_f1), (reference_seconds, reference_f1) = (
        time_call(lambda: predict_codes("logistic", train, holdout, targets)[0]),
        time_call(lambda: list(map(compute_reference_f1, targets))),
    )
    print(
        f"logistic, {len(targets)} codes: {optimized_seconds:.2f} s against {reference_seconds:.1f} s, "
        f"{reference_seconds / optimized_seconds:.1f} times; "
        f"F1 differs by at most {np.abs(optimized_f1 - reference_f1).max():.4f}"
    )


def benchmark_autoencoder_epochs(directory):
    """Compare RTSGAN's length-bucketed batches with random batches padded to the cohort's maximum series length."""
    cohort, settings = ehrsatz.read(directory), RTSGANSettings()
    autoencoder = ehrsatz.fit(cohort, model="rtsgan", epochs=1, seed=0).generator._networks[0]
    series = [
        autoencoder.grid.encode_records(shard)
        for shard in compute_statistics(cohort, min_patients=11, rng=np.random.default_rng(0))[1]
    ]
    phase, max_length = ReconstructionPhase(autoencoder, series, settings), series[0].lengths.max()
    phase.start_epoch(np.random.default_rng(0))

    def run_reference_epoch():
        for patient_indices in np.array_split(np.random.default_rng(0).permutation(len(cohort)), phase.steps_per_epoch):
            batch = autoencoder.build_batch(series[0], patient_indices)
            padded = {
                name: torch.cat([tensor, tensor.new_zeros(max_length - len(tensor), *tensor.shape[1:])])
                for name, tensor in batch._asdict().items()
                if name in ("values", "masks", "times")
            }
            phase.apply_gradient_step("loss", autoencoder.compute_loss(batch._replace(**padded)), phase.optimizer)

    optimized_seconds, reference_seconds = (
        time_call(lambda: [phase.step(step_index, 0) for step_index in range(phase.steps_per_epoch)])[0],
        time_call(run_reference_epoch)[0],
    )
    print(
        f"rtsgan: an autoencoder epoch takes {optimized_seconds:.1f} s against {reference_seconds:.1f} s, "
        f"{reference_seconds / optimized_seconds:.1f} times"
    )


def main():
    logging.disable(logging.WARNING)
    train, codes = read_sparse_matrix(Path(sys.argv[1]) / "train")
    for model_name in ("medgan", "medwgan", "medbgan"):
        with use_torch_seed(0):
            optimized_seconds, float32_seconds, reference_seconds = time_gan_epochs(train.sign(), model_name)
        print(
            f"{model_name}: an epoch takes {optimized_seconds:.2f} s against {reference_seconds:.2f} s, "
            f"{reference_seconds / optimized_seconds:.1f} times ({reference_seconds / float32_seconds:.1f} in float32)"
        )
    benchmark_logistic_regressions(train, read_sparse_matrix(Path(sys.argv[1]) / "holdout", codes)[0])
    with use_torch_seed(0):
        benchmark_autoencoder_epochs(Path(sys.argv[2]) / "train")


if __name__ == "__main__":
    main()
