"""Results as a self-contained HTML page and as JSON."""

from ehrsatz.report.documents import Comparison, ComparisonEntry, Report, Summary

__all__ = ["Comparison", "ComparisonEntry", "Report", "Summary"]
