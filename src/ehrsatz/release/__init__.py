"""What may leave with the output: names are screened before a fit, and the finished output is scanned."""

from ehrsatz.release.scan import ReleaseScanner
from ehrsatz.release.screening import Screening, screen_cohort

__all__ = ["ReleaseScanner", "Screening", "screen_cohort"]
