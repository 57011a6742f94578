"""Reference implementation of RTSGAN's equations, unbatched, using the model's weights and `torch.gru_cell`."""

import numpy as np
import torch
from torch.nn import functional

from ehrsatz.arrays.columns import CATEGORY, FLAG


def apply_leaky_relu(x):
    return functional.leaky_relu(x, 0.2)


def run_gru_step(network, x, states):
    next_states = []
    for ih, hh, state in zip(network.from_input, network.from_state, states, strict=True):
        x = torch.gru_cell(x[None], state[None], ih.weight, hh.weight, ih.bias, hh.bias)[0]
        next_states.append(x)
    return next_states


def split_by_variable(output, values):
    columns = output.columns
    return zip(columns.types, values[: columns.width].split(np.diff(columns.column_offsets).tolist()), strict=True)


def predict_values(output, hidden):
    return torch.cat(
        [
            x.softmax(0) if variable_type == CATEGORY else x.sigmoid()
            for variable_type, x in split_by_variable(output, output.layer(hidden))
        ]
    )


def compute_losses(output, prediction, target, mse_weight=1):
    for (variable_type, predicted), (_, expected) in zip(
        split_by_variable(output, prediction), split_by_variable(output, target), strict=True
    ):
        if variable_type == CATEGORY:
            yield -(expected * predicted.log()).sum()
        else:
            yield (
                functional.binary_cross_entropy(predicted, expected)
                if variable_type == FLAG
                else mse_weight * ((predicted - expected) ** 2).sum()
            )


def encode_sequence(model, inputs):
    states, outputs = [torch.zeros(model.width, dtype=torch.float64)] * model.layers, []
    for x in inputs:
        states = run_gru_step(model.encoder, x, states)
        outputs.append(states[-1])
    outputs = torch.stack(outputs)
    return apply_leaky_relu(model.pooled(torch.cat([outputs.max(0).values, outputs.mean(0), outputs[-1]]))), states


def compute_static_loss(model, summary, static_values, static_mask):
    value_loss = sum(
        loss * is_observed
        for loss, is_observed in zip(
            compute_losses(model.statics, predict_values(model.statics, summary), static_values),
            static_mask,
            strict=True,
        )
    )
    presence_loss = functional.binary_cross_entropy(
        model.presence(summary)[1:].sigmoid(), static_mask[model.optional_statics], reduction="sum"
    )
    return (value_loss + 0.1 * presence_loss) / len(static_mask)


def compute_mean(values):
    return sum(values) / max(len(values), 1)


def compute_complete_series_loss(model, batch, teacher_forcing_mask):
    """Compute the autoencoder loss for series without missing values. `teacher_forcing_mask` has shape (steps,)."""
    static_losses, value_losses = [], []
    for batch_index, (static_values, static_mask, length) in enumerate(
        zip(batch.statics, batch.static_mask, batch.lengths, strict=True)
    ):
        step_values = batch.values[:length, batch_index]
        summary, states = encode_sequence(model, [torch.cat([x, static_values]) for x in step_values])
        static_losses.append(compute_static_loss(model, summary, static_values, static_mask))
        prev_values = torch.zeros_like(step_values[0])
        for x, is_teacher_forced in zip(step_values, teacher_forcing_mask, strict=False):
            states = run_gru_step(model.decoder, torch.cat([prev_values, summary]), states)
            value_losses += compute_losses(model.output, prediction := predict_values(model.output, states[-1]), x)
            prev_values = x if is_teacher_forced else prediction.detach()
    alpha = len(static_mask) / (len(static_mask) + model.grid.feature_count)
    return alpha * compute_mean(static_losses) + (1 - alpha) * compute_mean(value_losses)


def compute_incomplete_series_loss(model, batch):
    """Compute the autoencoder loss for series with missing values."""

    def embed_step(static_values, x, last_observed, mask, time):
        time_features = model.clock(time[None])
        fields = torch.cat([static_values, x, last_observed[model.optional_columns], mask[model.optional_masks]])
        return model.embedding(fields) + torch.cat([time_features[:1], time_features[1:].sin()])

    static_losses, value_losses, mask_losses, unobserved_losses, time_losses = [], [], [], [], []
    missing_rates, mask_indices = (
        model.missing_rates,
        model.grid.feature_mask_index[model.grid.value_columns.column_feature],
    )
    for batch_index, (static_values, static_mask, length) in enumerate(
        zip(batch.statics, batch.static_mask, batch.lengths, strict=True)
    ):
        step_values, step_masks, step_times = (
            tensor[: max(length, 1), batch_index] for tensor in (batch.values, batch.masks, batch.times)
        )
        last_observed, lag, prev_time, prev_mask = (
            0 * step_values[0],
            0 * step_masks[0],
            0 * step_times[0],
            0 * step_masks[0],
        )
        embeddings, lags = [embed_step(static_values, last_observed, last_observed, prev_mask, prev_time)], []
        for x, mask, time in zip(step_values, step_masks, step_times, strict=True):
            lags.append(lag := time - prev_time + (1 - prev_mask) * lag)
            embeddings.append(embed_step(static_values, x, last_observed, mask, time))
            last_observed, prev_time, prev_mask = torch.where(mask[mask_indices] > 0, x, last_observed), time, mask
        summary, states = encode_sequence(model, embeddings[1:])
        *decision_states, generation_state = apply_leaky_relu(model.joined(torch.cat(states))).chunk(model.layers)
        static_losses.append(compute_static_loss(model, summary, static_values, static_mask))
        mask_probabilities = []
        for i in range(length):
            decision_states, mask = (
                run_gru_step(model.decider, embeddings[i], decision_states),
                step_masks[i][model.optional_masks],
            )
            decision = model.decision(decision_states[-1]).sigmoid()
            time_losses.append(((step_times[i - 1] if i else 0) + decision[0] - step_times[i]) ** 2)
            mask_losses.append(
                functional.binary_cross_entropy(
                    decision[1:], mask, torch.where(mask > 0, missing_rates, 1 - missing_rates)
                )
            )
            mask_probabilities.append(decision[1:])
            decayed_state = decision_states[-1] * torch.exp(
                -model.decay(functional.pad(torch.cat([mask, lags[i][model.optional_masks]]), (0, 1))).relu()
            )
            (generation_state,) = run_gru_step(model.generator, torch.cat([decayed_state, summary]), [generation_state])
            variable_losses = compute_losses(
                model.output, predict_values(model.output, generation_state), step_values[i], 10
            )
            value_losses.append(
                sum(
                    loss * is_observed
                    for loss, is_observed in zip(variable_losses, step_masks[i][model.feature_mask_index], strict=True)
                )
                / model.grid.feature_count
            )
        if length:
            unobserved_losses += list(
                -(1 - torch.stack(mask_probabilities).max(0).values).log()[
                    step_masks[:, model.optional_masks].sum(0) == 0
                ]
            )
    alpha = len(static_mask) / (len(static_mask) + model.grid.feature_count)
    return (
        alpha * compute_mean(static_losses)
        + (1 - alpha) * (compute_mean(value_losses) + compute_mean(mask_losses) + compute_mean(unobserved_losses))
        + 0.1 * compute_mean(time_losses)
    )


def compute_critic_loss(critic, real, fake, epsilon):
    interpolated = (epsilon[:, None] * real + (1 - epsilon[:, None]) * fake).requires_grad_()
    (gradient,) = torch.autograd.grad(critic(interpolated).sum(), interpolated, create_graph=True)
    return critic(fake).mean() - critic(real).mean() + 10 * ((gradient.norm(dim=1) - 1) ** 2).mean()
