"""Dense, unoptimized reference implementation of the medGAN papers' equations. The fast path must match it."""

import torch
from torch.nn import functional


def compute_reconstruction_loss(encoder, generator, x):
    latent = x @ encoder.weight + encoder.bias
    if generator.binary:
        probabilities = decode_latent(generator, latent.tanh())
        return -(x * (probabilities + 1e-12).log() + (1 - x) * (1 - probabilities + 1e-12).log()).sum(1).mean()
    return ((decode_latent(generator, latent.relu()) - x) ** 2).mean()


def decode_latent(generator, latent):
    logits = latent @ generator.decoder.weight.T + generator.decoder.bias
    return logits.sigmoid() if generator.binary else logits.relu()


def generate_samples(generator, hidden):
    for block_number, (layer, norm) in enumerate(generator.blocks, 1):
        activation = torch.tanh if generator.binary and block_number == len(generator.blocks) else torch.relu
        hidden = hidden + activation(norm(hidden @ layer.weight.T))
    return decode_latent(generator, hidden)


def compute_logits(critic, x):
    hidden = torch.cat([x, x.mean(0).expand_as(x)], 1) @ torch.cat([critic.own, critic.average]) + critic.bias
    for layer in [*critic.top.hidden, critic.top.output]:
        hidden = hidden.relu() @ layer.weight.T + layer.bias
    return hidden[:, 0]


def compute_critic_loss(model_name, critic, real, fake, epsilon):
    if model_name != "medwgan":
        return (
            -functional.logsigmoid(compute_logits(critic, real)).mean()
            - functional.logsigmoid(-compute_logits(critic, fake)).mean()
        )
    interpolated = (epsilon[:, None] * real + (1 - epsilon[:, None]) * fake).requires_grad_()
    (gradient,) = torch.autograd.grad(compute_logits(critic, interpolated).sum(), interpolated, create_graph=True)
    return (
        compute_logits(critic, fake).mean()
        - compute_logits(critic, real).mean()
        + 10 * ((gradient.norm(dim=1) - 1) ** 2).mean()
    )


def compute_generator_loss(model_name, critic, fake):
    logits = compute_logits(critic, fake)
    return {
        "medgan": -functional.logsigmoid(logits).mean(),
        "medwgan": -logits.mean(),
        "medbgan": (logits**2).mean() / 2,
    }[model_name]
