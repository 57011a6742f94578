"""RTSGAN (Pei et al. 2021): a recurrent autoencoder, and a WGAN-GP that generates its latent vectors."""

from ehrsatz.models.rtsgan.model import RTSGAN

__all__ = ["RTSGAN"]
