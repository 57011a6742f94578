"""The negative log-likelihood of a batch of real tokens, and its gradient."""

import math

import numpy as np
import torch
from torch import Tensor

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_kernel, to_int64
from ehrsatz.arrays.token_sequences import FIRST_BIN
from ehrsatz.models.autoregressive.compiled_vocabulary import CompiledVocabulary
from ehrsatz.models.autoregressive.event_time_logits import compute_event_time_weight
from ehrsatz.models.autoregressive.logit_workspace import TOKEN_WEIGHTS, Biases, LogitWorkspace
from ehrsatz.models.autoregressive.network import Network
from ehrsatz.models.autoregressive.pair_logits import accumulate_pair_gradients, add_pair_biases
from ehrsatz.models.autoregressive.query_batch import QueryBatch
from ehrsatz.models.autoregressive.softmax import backpropagate_tokens, compute_token_weights
from ehrsatz.models.autoregressive.tape import END_OF_WINDOW, FIRST_OCCURRENCE, READ, Tape, run_backward, run_forward
from ehrsatz.models.autoregressive.teacher_forcing import WindowBatch, build_training_batch
from ehrsatz.training.gradients import backpropagate


def compute_losses(
    network: Network,
    workspace: LogitWorkspace,
    batch: WindowBatch,
    first_value_weight: float,
    dropout_offset: float | None = None,
) -> tuple[Array, list[Tensor | None]]:
    """Return each target token's loss, shape (queries,), and the gradient of their sum for each parameter.

    Without `dropout_offset`, dropout is off and the gradient list is empty.
    """
    vocab, is_training = network.vocab, dropout_offset is not None
    # Threads can share `workspace`, so use a private scratch buffer.
    workspace = workspace._replace(scratch=np.zeros_like(workspace.scratch))
    query_batch, partition, tape = build_training_batch(network, batch)
    embedding, sums = network.embedding.detach().numpy(), np.zeros(network.sums_size, np.float32)
    run_forward(tape, embedding, sums, query_batch.inputs)
    inputs, weights = network.get_inputs(query_batch, partition).requires_grad_(is_training), network.get_biases()
    output = network(inputs, query_batch, partition, dropout_offset)

    biases = Biases(*(tensor.detach().numpy() for tensor in weights))
    grad_biases, grad_output = Biases(*map(np.zeros_like, biases)), np.zeros(len(output) * is_training, np.float32)
    losses, pair_scratch = np.empty(len(query_batch.queries)), np.zeros((2, vocab.group_count), np.float32)
    forward_arguments = query_batch, tape, output.detach().numpy(), first_value_weight
    _evaluate_tape(vocab, workspace, biases, *forward_arguments, losses, pair_scratch, grad_biases, grad_output)
    if not is_training:
        return losses[partition.rows], []

    grad_inputs, *grad_parameters = backpropagate(
        [output, *weights],
        [inputs, *list(network.parameters())[1:]],
        list(map(torch.from_numpy, (grad_output, *grad_biases))),
    )
    grad_embedding = np.zeros_like(embedding)
    run_backward(tape, grad_embedding, np.zeros_like(sums), grad_inputs.to("cpu", torch.float32).numpy())
    return losses[partition.rows], [torch.from_numpy(grad_embedding), *grad_parameters]


@compiled_kernel
def _evaluate_tape(
    vocab: CompiledVocabulary,
    workspace: LogitWorkspace,
    biases: Biases,
    query_batch: QueryBatch,
    tape: Tape,
    output: Array,
    first_value_weight: float,
    losses: Array,
    pair_scratch: Array,
    grad_biases: Biases,
    grad_output: Array,
) -> None:
    pair_logits, grad_pair_logits, window_start = pair_scratch[0], pair_scratch[1], 0
    for index in range(tape.length[0]):
        marker, argument = tape.instructions[index].target, to_int64(tape.instructions[index].source)
        if marker == FIRST_OCCURRENCE:
            add_pair_biases(workspace.pairs, biases.pair, argument, pair_logits)
            accumulate_pair_gradients(workspace.pairs, grad_biases.pair, argument, grad_pair_logits, -1.0)
        elif marker == END_OF_WINDOW:
            for earlier_index in range(window_start, index):
                if tape.instructions[earlier_index].target == FIRST_OCCURRENCE:
                    accumulate_pair_gradients(
                        workspace.pairs,
                        grad_biases.pair,
                        to_int64(tape.instructions[earlier_index].source),
                        grad_pair_logits,
                        1.0,
                    )
            for group in range(len(pair_logits)):
                pair_logits[group] = grad_pair_logits[group] = 0
            window_start = index
        elif marker == READ:
            query, bias_terms = query_batch.queries[argument], query_batch.bias_terms
            token, query_output = query.target_token, output[query.output_offset :]
            total = compute_token_weights(vocab, workspace, biases, query, bias_terms, pair_logits, query_output)
            loss_weight = (
                1 + first_value_weight * (query.feature != vocab.event_type_feature) / (1 + query.value_count) ** 2
            )
            target_weight = max(workspace.scratch[TOKEN_WEIGHTS, token], 1e-30)
            if query.feature > vocab.event_type_feature and token >= FIRST_BIN:
                gap = vocab.tokens[vocab.features[query.feature].first_token + token]
                time = query.time
                time_left = query.time_left
                target_weight *= compute_event_time_weight(
                    vocab, biases.event_time, time, time_left, query.target_gap, query.target_gap
                )
                target_weight /= compute_event_time_weight(
                    vocab, biases.event_time, time, time_left, gap.lower_bound, gap.upper_bound
                )
            losses[argument] = loss_weight * math.log(max(total, 1e-30) / target_weight)
            if len(grad_output) and total > 1e-30:
                grad_query_output = grad_output[query.output_offset :]
                backpropagate_tokens(
                    vocab,
                    workspace,
                    biases,
                    query,
                    bias_terms,
                    pair_logits,
                    query_output,
                    total,
                    token,
                    loss_weight,
                    grad_biases,
                    grad_pair_logits,
                    grad_query_output,
                )
