"""The default model in plain PyTorch: the specification that the compiled kernels are tested against.

A patient is a sequence of tokens, and each token is predicted by one query. There is no recurrence or attention.
A query sees sums of the embeddings of earlier tokens, and scalar features of the history. `state.py` and
`query_features.py` choose those embeddings and compute those scalars, without parameters. All that is learnt is here.

It handles one query at a time, without dropout, so it is for reading and testing, not for training.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ehrsatz.arrays import Array
from ehrsatz.arrays.token_sequences import END, FIRST_BIN, ON_PHASE, SAME, TO_LIMIT, TO_ZERO
from ehrsatz.models.autoregressive.calendar_weights import compute_calendar_weight
from ehrsatz.models.autoregressive.compiled_vocabulary import NONE, NUMERIC_BUCKETS
from ehrsatz.models.autoregressive.event_time_logits import get_bin_ranges
from ehrsatz.models.autoregressive.logit_workspace import BASIS_COUNT, KERNEL_COUNT, LogitWorkspace
from ehrsatz.models.autoregressive.network import Network
from ehrsatz.models.autoregressive.numeric_logits import DEVIATION_COUNT, OUTPUT_PENALTY
from ehrsatz.models.autoregressive.pair_logits import FORBIDDEN_LOGIT, PAIR_BIAS_SCALE
from ehrsatz.models.autoregressive.softmax import HISTORY_BIAS_SCALE
from ehrsatz.models.autoregressive.tape import END_OF_WINDOW, FIRST_OCCURRENCE, READ
from ehrsatz.models.autoregressive.teacher_forcing import WindowBatch, build_training_batch

_NUMERIC_OUTPUT_SIZES = [NUMERIC_BUCKETS, FIRST_BIN, 1, BASIS_COUNT, DEVIATION_COUNT, 6 * KERNEL_COUNT]


class ReferenceModel:
    """The loss as a differentiable function of the parameters of `network`."""

    def __init__(self, network: Network, workspace: LogitWorkspace) -> None:
        self.network, self.vocab, self.workspace = network, network.vocab, workspace

    def compute_losses(self, batch: WindowBatch, first_value_weight: float) -> tuple[Tensor, Tensor]:
        """Return each target token's weighted negative log-likelihood, shape (queries,), and the output penalty."""
        query_batch, _, tape = build_training_batch(self.network, batch)
        embedding, width = self.network.embedding, self.network.embedding.shape[1]
        sums = [torch.zeros(width)] * (self.network.sums_size // width)
        pair_logits, losses, penalty = torch.zeros(self.vocab.group_count), [], torch.zeros(())
        for target, source, scale, weight in tape.instructions[: tape.length[0]].tolist():
            if target >= 0:
                sums[target] = scale * sums[target] + weight * (embedding[source] if source >= 0 else sums[~source])
            elif target == FIRST_OCCURRENCE:
                pair_logits = self._add_pair_biases(pair_logits, source)
            elif target == END_OF_WINDOW:
                pair_logits = torch.zeros_like(pair_logits)
            elif target == READ:
                query = query_batch.queries.view(np.recarray)[source]
                scalars = torch.from_numpy(query_batch.inputs[source, self.network.sums_size :])
                output = self._compute_output(query, torch.cat([*sums, scalars]))
                terms = query_batch.bias_terms[query.terms_start : query.terms_stop]
                logits = self._compute_bias_logits(query, terms, output, pair_logits)
                if self.vocab.features[query.feature]["is_numeric"]:
                    probability, query_penalty = self._predict_number(query, logits, output)
                    penalty = penalty + query_penalty
                else:
                    probability = self._predict_category(query, logits, output)
                # A patient's first values of a feature count more, as all later ones depend on them.
                is_value = query.feature != self.vocab.event_type_feature
                losses.append(-(1 + first_value_weight * is_value / (1 + query.value_count) ** 2) * probability.log())
        return torch.stack(losses), penalty

    def _add_pair_biases(self, pair_logits: Tensor, group: int) -> Tensor:
        """Return `pair_logits`, shape (token groups,), after a patient's first token of `group`."""
        pairs = self.workspace.pairs
        associated = slice(*pairs.associated_offsets[group : group + 2])
        forbidden = pairs.forbidden_groups[slice(*pairs.forbidden_offsets[group : group + 2])]
        indices = torch.from_numpy(pairs.associated_groups[associated]).long()
        pair_logits = pair_logits.index_add(0, indices, PAIR_BIAS_SCALE * self.network.pair_bias[associated])
        return pair_logits.index_fill(0, torch.from_numpy(forbidden).long(), FORBIDDEN_LOGIT)

    def _compute_output(self, query: Any, inputs: Tensor) -> Tensor:
        """Apply one layer that the queried feature modulates, one residual block, and that feature's output head."""
        dense = self.network.dense
        gain, shift = 1 + dense.gain[query.condition_index], dense.shift[query.condition_index]
        hidden = functional.silu(gain * dense.entry(inputs) + shift)
        hidden = hidden + dense.down(functional.silu(dense.up(functional.layer_norm(hidden, hidden.shape))))
        output: Tensor = dense.heads[self.vocab.features[query.feature]["head"]](hidden)
        return output

    def _compute_bias_logits(self, query: Any, terms: Array, output: Tensor, pair_logits: Tensor) -> Tensor:
        """Return the logits from the prior, the token biases, the history and the pairs, shape (feature's tokens,)."""
        feature = self.vocab.features[query.feature]
        tokens = slice(feature["first_token"], feature["first_token"] + feature["size"])
        logits = torch.from_numpy(self.workspace.log_prior[tokens]) + self.network.token_bias[tokens]
        # Each term says how a token relates to the history. It has a bias of its own, and a gate in the output.
        for index, (token, bias_index, gate_index, group, weight) in enumerate(terms.tolist()):
            is_later_table_term = index == 1 and query.next_table_start
            affected = slice(token, self.vocab.stop_token if is_later_table_term else token + 1)
            logits[affected] += weight * (
                HISTORY_BIAS_SCALE * self.network.history_bias[bias_index] + 2 * output[gate_index]
            )
            if group != NONE and pair_logits[group] > FORBIDDEN_LOGIT / 2:
                logits[affected] += weight * pair_logits[group]
        if feature["is_static"] or not feature["is_numeric"]:
            logits = logits + pair_logits[self.vocab.tokens["group"][tokens].tolist()]
        return logits

    def _predict_category(self, query: Any, logits: Tensor, output: Tensor) -> Tensor:
        """Return the target token's probability under a softmax over the valid tokens."""
        offset = self.vocab.bucket_count + self.vocab.features[query.feature]["head_offset"]
        indices = torch.arange(len(logits))
        is_valid = (indices >= query.tokens_start) & (indices < query.tokens_stop)
        weights = (logits + output[offset : offset + len(logits)]).exp() * is_valid
        if query.feature == self.vocab.event_type_feature and self.vocab.has_unordered_types:
            # Stick-breaking: the types of a set are accepted or rejected in turn, independently of one another.
            weights = weights * torch.cumprod(1 / (1 + weights * torch.from_numpy(self.vocab.is_unordered)), 0)
        probabilities: Tensor = weights / weights.sum()
        return probabilities[query.target_token]

    def _predict_number(self, query: Any, logits: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the target token's probability, and the L2 penalty on the outputs that the loss leaves free."""
        vocab, first_bin = self.vocab, self.vocab.features[query.feature]["first_token"] + FIRST_BIN
        _, special, overflow, basis_weights, deviation_weights, kernels = torch.split(output, _NUMERIC_OUTPUT_SIZES)
        bin_count, kernels = len(logits) - FIRST_BIN, kernels.view(KERNEL_COUNT, -1)
        bins = vocab.tokens[first_bin : first_bin + bin_count]
        scores = torch.from_numpy(vocab.normal_scores[first_bin : first_bin + bin_count])

        basis = torch.from_numpy(self.workspace.basis_functions[bin_count, :, :bin_count])
        bin_logits = logits[FIRST_BIN:] + basis_weights @ basis + deviation_weights @ _measure_deviations(query, scores)
        bin_weights = bin_logits.exp() * _compute_mixture(query, kernels, scores)
        is_time = query.feature > vocab.event_type_feature
        if is_time:
            time_weights = torch.stack(
                [self._compute_gap_weight(query, gap["lower_bound"], gap["upper_bound"]) for gap in bins]
            )
            bin_weights = bin_weights * time_weights
        if is_time and vocab.has_calendar:
            ranges = zip(
                query.calendar_time + bins["lower_bound"], query.calendar_time + bins["upper_bound"], strict=True
            )
            bin_weights = bin_weights * torch.tensor(
                [compute_calendar_weight(vocab, query.profile_index, *times) for times in ranges]
            )
        bin_probabilities = bin_weights / bin_weights.sum()

        # The mass past the patient's time limit is censored, and moves to a special token.
        in_limit = (torch.arange(FIRST_BIN, len(logits)) < query.tokens_stop).float()
        if query.tokens_stop > FIRST_BIN:
            in_limit[query.tokens_stop - 1 - FIRST_BIN] = query.last_bin_fraction
        special_factors, censored = torch.ones(FIRST_BIN), torch.zeros(FIRST_BIN)
        special_factors[SAME] = float(query.value_count > 0 or query.feature == vocab.gap_feature)
        special_factors[ON_PHASE] = float(query.allows_exact_token)  # COPY has the same index
        if query.feature == vocab.gap_feature and query.time < 0:  # only a gap that reaches time 0 can stop there
            reaches_zero = torch.from_numpy(bins["upper_bound"] >= -query.time)
            reaches_zero[-1] = True
            special_factors[TO_ZERO] = bin_probabilities[reaches_zero].sum()
        censored_token = TO_LIMIT if query.feature == vocab.end_feature else END
        censored[censored_token] = (bin_probabilities * (1 - in_limit)).sum() * overflow[0].exp()
        special_weights = (logits[:FIRST_BIN] + 2 * special).exp() * special_factors + censored
        weights = torch.cat([special_weights, bin_probabilities * in_limit])

        probability = weights[query.target_token] / weights.sum()
        if is_time and query.target_token >= FIRST_BIN:  # the exact gap within its bin
            exact_weight = self._compute_gap_weight(query, query.target_gap, query.target_gap)
            probability = probability * exact_weight / time_weights[query.target_token - FIRST_BIN]
        return probability, OUTPUT_PENALTY / 2 * (basis_weights.square().sum() + kernels[:, -1].square().sum())

    def _compute_gap_weight(self, query: Any, min_gap: float, max_gap: float) -> Tensor:
        """Return the mean weight of the times that these gaps reach, times that of the follow-up that they leave."""
        weights = (3 * self.network.event_time_bias).clamp(-4, 4).exp()
        time_range, time_left_range = get_bin_ranges(self.vocab, query.time, query.time_left, min_gap, max_gap)
        return weights[slice(*time_range)].mean() * weights[slice(*time_left_range)].mean()


def _measure_deviations(query: Any, scores: Tensor) -> Tensor:
    """Return how each bin's normal score differs from the patient's earlier values, shape (DEVIATION_COUNT, bins)."""
    below, above = float(query.min_score) - scores, scores - float(query.max_score)
    jump = ((scores - float(query.last_score)).abs() * float(query.inverse_volatility)).clamp(max=6)
    features = [below > 0, above > 0, torch.maximum(below, above).clamp(0, 2), 0.4 * jump, (jump - 2).clamp(0, 1)]
    return torch.stack(features) * bool(query.inverse_volatility)


def _compute_mixture(query: Any, kernels: Tensor, scores: Tensor) -> Tensor:
    """Return the density of heavy-tailed kernels around the predicted values, at each bin's normal score."""
    intercepts, slopes, log_sharpness, log_weights = torch.split(kernels, [1, 3, 1, 1], dim=1)
    history = torch.tensor([query.last_score, query.moving_average, query["mean"]])
    centers = (intercepts + (slopes + 0.2) @ history[:, None]).clamp(-20, 20)
    sharpness = (2 * log_sharpness - 1 - torch.arange(KERNEL_COUNT)[:, None]).clamp(-5, 4).exp()
    densities: Tensor = log_weights.clamp(-8, 8).exp() * sharpness / (1 + ((scores - centers) * sharpness) ** 2) ** 3
    return densities.sum(0)
