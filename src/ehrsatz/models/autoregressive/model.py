"""The default model's `Generator`: fitting and sampling."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Self

import numpy as np

from ehrsatz.arrays import Records, RecordSpec
from ehrsatz.arrays.token_sequences import TokenSequences, Vocabulary, detokenize_records, tokenize_records
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.core.spill import SpillList
from ehrsatz.models.autoregressive import sizing
from ehrsatz.models.autoregressive.calibration import estimate_pool_ratio, select_calibrated
from ehrsatz.models.autoregressive.compiled_vocabulary import compile_vocabulary
from ehrsatz.models.autoregressive.network import Network, NetworkConfig
from ehrsatz.models.autoregressive.outcome import fit_outcome, resample_outcome
from ehrsatz.models.autoregressive.sampling import sample_sequences
from ehrsatz.models.autoregressive.training import LikelihoodPhase
from ehrsatz.models.base import Generator
from ehrsatz.training.checkpoints import get_weights, load_weights
from ehrsatz.training.context import FitContext
from ehrsatz.training.threads import WORKER_COUNT, create_thread_pool
from ehrsatz.training.trainer import SELECTION_METRIC, train_phase, use_torch_seed

_MIN_PATIENTS_PER_THREAD = 1000  # smaller batches do not benefit from another thread
_MIN_CALIBRATED_COUNT = 500
_BATCH_TOKENS = 2**22  # tokens sampled before each detokenization


class Autoregressive(Generator):
    @classmethod
    def fit(cls, layout: RecordSpec, census: TokenStatistics, shards: Sequence[Records], run: FitContext) -> Self:
        vocabulary, patient_count = Vocabulary(layout), sum(map(len, shards))
        network_config, training_config = sizing.choose_configs(
            patient_count, int(census.token_counts.sum()), int(vocabulary.feature_sizes[~vocabulary.is_numeric].sum())
        )
        training_config.epochs = run.epochs or training_config.epochs
        train_shards, validation = _split_validation(
            shards, vocabulary, sizing.get_validation_size(patient_count), np.random.default_rng(run.seed)
        )
        with use_torch_seed(run.seed), create_thread_pool() as parallel_map:
            network = _build_network(vocabulary, census, network_config)
            network.dense.to(run.device)
            phase = LikelihoodPhase(network, census, train_shards, validation, training_config, parallel_map)
            if phase.steps_per_epoch:  # there are no steps if every feature is constant
                train_phase(phase, training_config.epochs, run, 1 / (1 + training_config.refit_fraction / 2))
                best_epoch = min(run.history[phase.title], key=lambda metrics: metrics.get(SELECTION_METRIC, np.inf))[
                    "epoch"
                ]
                # The validation set has fixed the epoch count. A small cohort also needs those patients for training.
                if epochs := round(training_config.refit_fraction * best_epoch):
                    network.load_state_dict(phase.best_module.state_dict())
                    all_patients = [TokenSequences.concatenate([*train_shards, validation])]
                    empty_validation = validation.select_patients(np.zeros(0, int))
                    refit_config = training_config.model_copy(
                        update={"learning_rate": training_config.learning_rate / 2}
                    )
                    phase = LikelihoodPhase(network, census, all_patients, empty_validation, refit_config, parallel_map)
                    train_phase(phase, epochs, run)
        settings = {
            "patient_count": patient_count,
            "network": network_config.model_dump(),
            "training": training_config.model_dump(),
        }
        outcome_weights = fit_outcome(chain([validation], train_shards), vocabulary)
        return cls(layout, census, settings, get_weights(phase.best_module) | outcome_weights)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.layout)

    @cached_property
    def _network(self) -> Network:
        with use_torch_seed(0):  # weight initialization must not change the caller's random state
            network = _build_network(self._vocabulary, self.census, NetworkConfig(**self.settings["network"]))
        load_weights(network, {name: self.weights[name] for name in network.state_dict()})
        network.dense.to(self.device)
        return network.requires_grad_(False)

    @property
    def batch_size(self) -> int:
        record_length = max(self.census.token_counts.sum() / self.settings["patient_count"], 1)
        return int(np.clip(_BATCH_TOKENS / record_length, 256, 40_000))

    def sample(self, count: int, rng: np.random.Generator, repairs: Counter[str]) -> Records:
        moments, train_count = self.census.moments, self.settings["patient_count"]
        if not len(moments.pairs):
            return detokenize_records(self._sample_pool(count, rng), self._vocabulary)
        # A few patients are a subset of a larger sample, since they cannot have the moments themselves.
        selected_count = max(count, min(train_count, _MIN_CALIBRATED_COUNT))
        min_ratio, max_ratio = sizing.get_pool_ratios(int(self.census.token_counts.sum()))
        pool = self._sample_pool(round(min_ratio * selected_count), rng)
        variables = moments.compute_variables(pool, self._vocabulary)
        ratio = min(estimate_pool_ratio(variables, moments), max_ratio)
        # A few very long records take as long to sample as many, so a second pool would double the time.
        if ratio > 1.1 * min_ratio and not self.layout.enforce_counts:
            extension = self._sample_pool(round((ratio - min_ratio) * selected_count), rng)
            pool = TokenSequences.concatenate([pool, extension])
            variables = np.hstack([variables, moments.compute_variables(extension, self._vocabulary)])
        indices = select_calibrated(variables, selected_count, moments, train_count, rng)
        return detokenize_records(pool.select_patients(indices[:count]), self._vocabulary)

    def _sample_pool(self, count: int, rng: np.random.Generator) -> TokenSequences:
        worker_count = min(WORKER_COUNT, 1 + count // _MIN_PATIENTS_PER_THREAD)
        jobs = zip(
            np.diff(np.linspace(0, count, worker_count + 1).astype(int)).tolist(), rng.spawn(worker_count), strict=True
        )
        sample = partial(sample_sequences, self._network, self._vocabulary, self.census)
        with create_thread_pool() as parallel_map:
            parts = parallel_map(lambda job: sample(*job), jobs)
        return resample_outcome(TokenSequences.concatenate(parts), self._vocabulary, self.census, self.weights, rng)


def _build_network(vocabulary: Vocabulary, token_statistics: TokenStatistics, config: NetworkConfig) -> Network:
    compiled = compile_vocabulary(vocabulary, token_statistics, has_waiting_times=config.has_waiting_times)
    return Network(compiled, len(token_statistics.associated_pairs), config)


def _split_validation(
    shards: Sequence[Records], vocabulary: Vocabulary, count: int, rng: np.random.Generator
) -> tuple[Sequence[TokenSequences], TokenSequences]:
    """Return the tokenized training shards, and a validation set of about `count` patients."""
    train_shards, validation = SpillList[TokenSequences](), []
    for shard in shards:
        sequences, patient_indices = tokenize_records(shard, vocabulary), rng.permutation(len(shard))
        validation_size = min(count // len(shards) or 1, len(shard) - 1)
        train_shards.append(sequences.select_patients(patient_indices[validation_size:]))
        validation.append(sequences.select_patients(patient_indices[:validation_size]))
    return train_shards, TokenSequences.concatenate(validation)
