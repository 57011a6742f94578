"""Fitting and sampling for medGAN, medWGAN and medBGAN."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
import torch
from scipy import sparse

from ehrsatz.arrays import Array, Records, RecordSpec
from ehrsatz.arrays.matrix import CodeMatrix
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.core.messages import InputError, Problem, format_list, log_warning
from ehrsatz.models.adversarial import BoundarySeekingLoss, Loss, StandardLoss, WassersteinLoss
from ehrsatz.models.base import Generator
from ehrsatz.models.medgan.networks import Discriminator, Encoder, GeneratorNetwork
from ehrsatz.models.medgan.settings import DEFAULT_EPOCHS, MedGANSettings
from ehrsatz.models.medgan.training import AdversarialPhase, PretrainingPhase, round_counts
from ehrsatz.training.checkpoints import get_weights, load_weights
from ehrsatz.training.context import FitContext
from ehrsatz.training.trainer import train_phase, use_torch_seed

PRETRAINING_TIME_FRACTION = 0.15  # maximum fraction of the time limit; the GAN gets the remainder
_MAX_BATCH_ELEMENTS = 2**24
_MAX_RESAMPLE_ATTEMPTS = 20


class MedGAN(Generator):
    Settings = MedGANSettings
    loss: ClassVar[Loss] = StandardLoss()

    @classmethod
    def fit(cls, layout: RecordSpec, census: TokenStatistics, shards: Sequence[Records], run: FitContext) -> Self:
        code_matrix = CodeMatrix(layout)
        if not code_matrix.width:
            cause = f"{cls.__name__} needs a code or category that at least min_patients patients have, but found none"
            raise InputError(Problem(cause, "Use the default model, which also learns numbers and dates"))
        matrix = sparse.vstack([code_matrix.of(shard) for shard in shards], "csr")
        settings: MedGANSettings = run.settings.model_copy()
        settings.data = settings.data or ("count" if matrix.max() > 1 else "binary")
        cls._warn_about_limitations(code_matrix, drops_repeats=settings.data == "binary" and matrix.max() > 1)
        if settings.data == "binary":
            matrix = matrix.sign()

        order = np.random.default_rng(run.seed).permutation(matrix.shape[0])
        validation_count = int(np.clip(round(settings.validation * len(order)), 1, len(order) - 2))
        phase_arguments = matrix[order[validation_count:]], matrix[order[:validation_count]], settings
        with use_torch_seed(run.seed):
            encoder = Encoder(code_matrix.width, settings).to(run.device)
            generator = GeneratorNetwork(code_matrix.width, settings).to(run.device)
            critic = Discriminator(code_matrix.width, settings).to(run.device)
            if settings.pretrain_epochs:
                pretraining_phase = PretrainingPhase(encoder, generator, *phase_arguments)
                train_phase(pretraining_phase, settings.pretrain_epochs, run, PRETRAINING_TIME_FRACTION)
            adversarial_phase = AdversarialPhase(critic, cls.loss, generator, *phase_arguments)
            train_phase(adversarial_phase, run.epochs or DEFAULT_EPOCHS, run)
        with use_torch_seed(run.seed):
            generator.update_batch_norms(settings.refresh_batches, adversarial_phase.batch_size)
        support = {
            "values": (matrix[:, code_matrix.codes :].sum(0) > 0),
            "has_rows": np.array([np.diff(matrix[:, : code_matrix.codes].indptr).min() > 0]),
        }
        return cls(layout, census, settings.model_dump(), get_weights(generator) | support)

    @classmethod
    def _warn_about_limitations(cls, code_matrix: CodeMatrix, *, drops_repeats: bool) -> None:
        if omitted_columns := code_matrix.list_omitted_columns():
            log_warning(
                f"{cls.__name__} learns only codes and categories. "
                f"Empty in the output: {format_list(omitted_columns, 40)}."
            )
        if code_matrix.record_spec.has_ranked_rows:
            log_warning(f"{cls.__name__} does not learn ranks: the output lists each patient's codes by frequency.")
        if drops_repeats:
            log_warning("With data=binary, a code that a patient has several times counts once.")

    @cached_property
    def _code_matrix(self) -> CodeMatrix:
        return CodeMatrix(self.layout)

    @cached_property
    def _network(self) -> GeneratorNetwork:
        with use_torch_seed(0):  # weight initialization must not advance the caller's random state
            generator = GeneratorNetwork(self._code_matrix.width, MedGANSettings(**self.settings))
        load_weights(generator, {name: self.weights[name] for name in generator.state_dict()})
        return generator.to(self.device).eval()

    @property
    def batch_size(self) -> int:
        return int(np.clip(_MAX_BATCH_ELEMENTS // self._code_matrix.width, 100, 8192))

    @torch.no_grad()
    def sample(self, count: int, rng: np.random.Generator, repairs: Counter[str]) -> Records:
        code_matrix, fakes = self._code_matrix, self._generate_rows(count, rng)
        # Every real patient has a row, and an output that is only an event table would omit a patient without one.
        if self.weights["has_rows"][0]:
            for _ in range(_MAX_RESAMPLE_ATTEMPTS):
                empty_rows = (fakes[:, : code_matrix.codes].amax(1) <= 0.5).nonzero()[:, 0]
                fakes[empty_rows] = self._generate_rows(len(empty_rows), rng)
            top_codes = torch.arange(count), fakes[:, : code_matrix.codes].argmax(1)
            fakes[top_codes] = fakes[top_codes].clamp(min=1)
        scores = np.where(
            self.weights["values"],
            fakes[:, code_matrix.codes :].numpy() + 1e-6 * rng.random((count, code_matrix.width - code_matrix.codes)),
            -1,
        )
        values: list[Array] = [
            scores[:, start:stop].argmax(1) for start, stop in pairwise(code_matrix.first_value - code_matrix.codes)
        ]
        counts = round_counts(fakes[:, : code_matrix.codes].clamp(max=self.layout.max_rows))
        return code_matrix.records(counts, np.array(values, int).reshape(len(values), count).T)

    def _generate_rows(self, count: int, rng: np.random.Generator) -> torch.Tensor:
        noise = torch.from_numpy(rng.standard_normal((count, self._network.latent), np.float32))
        fakes: torch.Tensor = self._network(noise.to(self.device))
        return fakes.cpu()


class MedWGAN(MedGAN):
    loss = WassersteinLoss()


class MedBGAN(MedGAN):
    loss = BoundarySeekingLoss()
