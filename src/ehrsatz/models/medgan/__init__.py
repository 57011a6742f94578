"""medGAN (Choi et al. 2017), and medWGAN and medBGAN (Baowaly et al. 2019), which differ from it only in the loss."""

from ehrsatz.models.medgan.model import MedBGAN, MedGAN, MedWGAN

__all__ = ["MedBGAN", "MedGAN", "MedWGAN"]
