"""Embedding sums, updated by a tape of instructions.

An instruction scales one sum and adds a multiple of an embedding, or of another sum, to it. That is linear, so running
the tape backward gives the gradient of the embeddings.
"""

from typing import NamedTuple

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import compiled_kernel, compiled_step, make_struct_dtype

MAX_INSTRUCTIONS = 34  # per token
# Markers, which are targets other than a sum. READ copies all sums to a row of the network's input, FIRST_OCCURRENCE
# records a token group that is new for the patient, and END_OF_WINDOW ends a training window.
READ, FIRST_OCCURRENCE, END_OF_WINDOW = -2, -3, -4
_INSTRUCTION = make_struct_dtype(target=np.int32, source=np.int32, scale=np.float32, weight=np.float32)


class Tape(NamedTuple):
    instructions: Array  # `source` is an embedding index or, if negative, the bitwise complement of a sum index
    length: Array  # (1,): number of instructions written


def create_tape(token_count: int) -> Tape:
    return Tape(np.empty(token_count * MAX_INSTRUCTIONS, _INSTRUCTION), np.zeros(1, np.int64))


@compiled_step
def _append_instruction(tape: Tape, target: int, source: int, scale: float, weight: float) -> None:
    instruction = tape.instructions[tape.length[0]]
    instruction.target, instruction.source, instruction.scale, instruction.weight = target, source, scale, weight
    tape.length[0] += 1


@compiled_step
def add_embedding(tape: Tape, target: int, embedding: int, weight: float) -> None:
    if target >= 0 and weight:
        _append_instruction(tape, target, embedding, 1.0, weight)


@compiled_step
def combine_sums(tape: Tape, target: int, scale: float, source: int, weight: float) -> None:
    """Append the instruction `sums[target] = scale * sums[target] + weight * sums[source]`."""
    if target >= 0:
        _append_instruction(tape, target, ~source if source >= 0 else 0, scale, weight if source >= 0 else 0.0)


@compiled_step
def clear_sum(tape: Tape, target: int) -> None:
    if target >= 0:
        _append_instruction(tape, target, 0, 0.0, 0.0)


@compiled_step
def append_marker(tape: Tape, marker: int, argument: int) -> None:
    _append_instruction(tape, marker, argument, 1.0, 0.0)


@compiled_kernel
def run_forward(tape: Tape, embedding: Array, sums: Array, inputs: Array) -> None:
    """Execute the tape, updating `sums` and, at each READ, the start of a row of `inputs`.

    Shapes: `embedding` (embeddings, width), `sums` (sum count * width,), `inputs` (queries, input size).
    """
    width = embedding.shape[1]
    for index in range(tape.length[0]):
        instruction = tape.instructions[index]
        if instruction.target == READ:
            row = inputs[instruction.source]
            for k in range(len(sums)):
                row[k] = sums[k]
        if instruction.target < 0:
            continue
        target, scale, weight = sums[instruction.target * width :], instruction.scale, instruction.weight
        source = embedding[instruction.source] if instruction.source >= 0 else sums[~instruction.source * width :]
        for k in range(width):
            target[k] = scale * target[k] + weight * source[k]


@compiled_kernel
def run_backward(tape: Tape, grad_embedding: Array, grad_sums: Array, grad_inputs: Array) -> None:
    """Accumulate `grad_embedding` from `grad_inputs`. The shapes are those of `run_forward`."""
    width = grad_embedding.shape[1]
    for index in range(tape.length[0] - 1, -1, -1):
        instruction = tape.instructions[index]
        if instruction.target == READ:
            grad_row = grad_inputs[instruction.source]
            for k in range(len(grad_sums)):
                grad_sums[k] += grad_row[k]
        if instruction.target < 0:
            continue
        grad_target, scale, weight = grad_sums[instruction.target * width :], instruction.scale, instruction.weight
        grad_source = (
            grad_embedding[instruction.source] if instruction.source >= 0 else grad_sums[~instruction.source * width :]
        )
        for k in range(width):
            grad_source[k] += weight * grad_target[k]
            grad_target[k] *= scale
