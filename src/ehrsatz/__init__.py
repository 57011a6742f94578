"""Point it at a patient extract; get the same tables filled with invented patients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ehrsatz.cohort import Cohort, Schema
    from ehrsatz.core.messages import InputError, PrivacyError
    from ehrsatz.io import read, write
    from ehrsatz.pipeline.comparison import compare, evaluate
    from ehrsatz.pipeline.fitting import fit
    from ehrsatz.pipeline.model import Model, load
    from ehrsatz.pipeline.synthesis import synthesize
    from ehrsatz.pooling import PooledEstimate, pool_estimates
    from ehrsatz.preparation import reduce_codes, select, to_matrix
    from ehrsatz.report import Report

__all__ = [
    "Cohort",
    "InputError",
    "Model",
    "PooledEstimate",
    "PrivacyError",
    "Report",
    "Schema",
    "compare",
    "evaluate",
    "fit",
    "load",
    "pool_estimates",
    "read",
    "reduce_codes",
    "select",
    "synthesize",
    "to_matrix",
    "write",
]

_EXPORTS_BY_MODULE = {
    "cohort": ("Cohort", "Schema"),
    "io": ("read", "write"),
    "core.messages": ("InputError", "PrivacyError"),
    "pipeline.fitting": ("fit",),
    "pipeline.comparison": ("compare", "evaluate"),
    "pipeline.model": ("Model", "load"),
    "pipeline.synthesis": ("synthesize",),
    "pooling": ("PooledEstimate", "pool_estimates"),
    "preparation": ("reduce_codes", "select", "to_matrix"),
    "report": ("Report",),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `ehrsatz --help` does not wait for the numerical libraries."""
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"ehrsatz.{module_name}"), name)
    raise AttributeError(f"module 'ehrsatz' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
