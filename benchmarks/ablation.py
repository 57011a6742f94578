"""Refit the default model without each group of inputs or biases, and print the rise in validation loss.

The rise is in nats per 1,000 tokens. The last row has the difference that other initial weights make.
"""

import argparse
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from measuring import print_header, print_row

import ehrsatz
from ehrsatz.models.autoregressive import history_biases as biases
from ehrsatz.models.autoregressive import model, scoring, sizing
from ehrsatz.models.autoregressive import numeric_logits as numeric
from ehrsatz.models.autoregressive import query_features as features
from ehrsatz.models.autoregressive.compiled_vocabulary import NUMERIC_HEAD
from ehrsatz.models.autoregressive.network import Network
from ehrsatz.statistics import compute_statistics
from ehrsatz.training.context import FitContext


class Ablation(NamedTuple):
    """The parts of the model that are held at zero."""

    scalars: range = range(0)  # indices of scalar features
    gates: tuple[int, ...] = ()  # gate indices of an event type query's bias terms
    bias_feature_type: str | None = None  # "numeric" or "categorical": all bias terms of such features
    numeric_outputs: range = range(0)
    parameter: str | None = None


ABLATIONS = {
    "series statistics": Ablation(scalars=range(features._MIN_SCORE, features._LOG_TIME_LEFT)),
    "timeline position": Ablation(scalars=range(features._LOG_TIME_LEFT, features._TOP_IN_STEP)),
    "most frequent event type": Ablation(scalars=range(features._TOP_IN_STEP, features._LOG_ROWS_PER_STEP)),
    "current visit": Ablation(scalars=range(features._VISIT_STATUS, features._LOG_REMAINING_ROWS)),
    "remaining rows": Ablation(scalars=range(features._LOG_REMAINING_ROWS, features._PHASE_STRENGTH)),
    "dominant phase": Ablation(scalars=range(features._PHASE_STRENGTH, features._HAS_NEW_SOURCE)),
    "row and step one-hots": Ablation(scalars=range(features._SCALAR_COUNT, features.QUERY_FEATURE_COUNT)),
    "earlier bins": Ablation(bias_feature_type="numeric"),
    "earlier categories": Ablation(bias_feature_type="categorical"),
    "matching steps": Ablation(gates=tuple(range(biases._MATCH_BUCKET, biases._LAG_GATE))),
    "mean interval": Ablation(gates=tuple(range(biases._INTERVAL_BUCKET, biases._RATE_GATE))),
    "required rate": Ablation(gates=(biases._LAG_GATE, *range(biases._RATE_GATE, biases._WAIT_GATE + 1))),
    "basis functions": Ablation(numeric_outputs=range(numeric._BASIS, numeric._DEVIATION)),
    "deviations": Ablation(numeric_outputs=range(numeric._DEVIATION, numeric._KERNEL)),
    "token pairs": Ablation(parameter="pair_bias"),
    "event times": Ablation(parameter="event_time_bias"),
}


def patch_model(ablation, stack, seed):
    build_batch, compute_losses = scoring.build_training_batch, scoring.compute_losses

    def build_ablated_batch(network, batch):
        query_batch, partition, tape = build_batch(network, batch)
        query_batch.inputs[:, network.sums_size + np.array(ablation.scalars, int)] = 0
        queries = query_batch.queries[partition.rows]
        term_features = np.repeat(queries["feature"], queries["terms_stop"] - queries["terms_start"])
        terms = query_batch.bias_terms[: len(term_features)]
        is_numeric = network.vocab.features["is_numeric"][term_features]
        is_event_type = term_features == network.vocab.event_type_feature
        is_ablated = is_event_type & np.isin(terms["gate_index"], ablation.gates)
        if ablation.bias_feature_type == "numeric":
            is_ablated |= is_numeric
        elif ablation.bias_feature_type == "categorical":
            is_ablated |= ~is_numeric & (~is_event_type | (terms["gate_index"] < biases._MATCH_BUCKET))
        terms["weight"][is_ablated] = 0
        return query_batch, partition, tape

    @torch.no_grad()
    def reset_parameters(network):
        for parameter in network.dense.heads[NUMERIC_HEAD].parameters():
            parameter.data[list(ablation.numeric_outputs)] = 0
        if ablation.parameter:
            network.get_parameter(ablation.parameter).data.zero_()

    def compute_ablated_losses(network, *arguments):
        reset_parameters(network)
        return compute_losses(network, *arguments)

    def create_network(*arguments):
        torch.manual_seed(seed)
        return Network(*arguments)

    def choose_without_refit(*arguments, choose_configs=sizing.choose_configs):
        network_config, training_config = choose_configs(*arguments)
        return network_config, training_config.model_copy(update={"refit_fraction": 0})

    stack.enter_context(mock.patch.object(scoring, "build_training_batch", build_ablated_batch))
    stack.enter_context(mock.patch("ehrsatz.models.autoregressive.training.compute_losses", compute_ablated_losses))
    stack.enter_context(mock.patch.object(model, "Network", create_network))
    stack.enter_context(mock.patch.object(sizing, "choose_configs", choose_without_refit))
    stack.enter_context(mock.patch.object(sizing, "get_validation_size", lambda patient_count: patient_count // 5))


def measure_loss(statistics, shards, ablation, seed=0):
    """Return the best epoch's validation loss, in nats per 1,000 tokens."""
    context, token_statistics = FitContext(seed=0, settings=None), statistics.tokens
    with ExitStack() as stack:
        patch_model(ablation, stack, seed)
        model.Autoregressive.fit(statistics.encoding.layout, token_statistics, shards, context)
    tokens_per_patient = token_statistics.token_counts.sum() / sum(map(len, shards))
    return 1000 * min(metrics["score"] for metrics in context.history["Training"]) / tokens_per_patient


def load_records(directory, max_rows):
    cohort = ehrsatz.read(directory)
    row_count = sum(len(cohort[name]) for name in cohort.schema.linked_tables)
    cohort = cohort.split(max_rows / row_count, seed=0)[0] if row_count > max_rows else cohort
    return compute_statistics(cohort, min_patients=11, rng=np.random.default_rng(0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--max-rows", type=int, default=150_000, help="a larger cohort is subsampled by patient")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    cohorts = [load_records(directory, options.max_rows) for directory in options.directories]
    baselines = np.array([measure_loss(*cohort, Ablation()) for cohort in cohorts])
    print_header("Without", *options.directories)
    for name, ablation, seed in [*((*item, 0) for item in ABLATIONS.items()), ("(another seed)", Ablation(), 1)]:
        losses = np.array([measure_loss(*cohort, ablation, seed) for cohort in cohorts])
        print_row(name, *(f"{difference:+.1f}" for difference in losses - baselines))


if __name__ == "__main__":
    main()
