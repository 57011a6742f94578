"""From a cohort to arrays and back. These are pure functions of parameters that `statistics` estimates."""

from ehrsatz.encoding.decoder import Decoder
from ehrsatz.encoding.spec import Encoding

__all__ = ["Decoder", "Encoding"]
