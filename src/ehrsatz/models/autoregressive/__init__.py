"""The default model: a small network that generates a patient one token at a time, trained by maximum likelihood."""

from ehrsatz.models.autoregressive.model import Autoregressive

__all__ = ["Autoregressive"]
