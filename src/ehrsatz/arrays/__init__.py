"""Patients as NumPy arrays: the output of `encoding` and the input of every model. No table or training code."""

from ehrsatz.arrays.bins import Bins
from ehrsatz.arrays.layout import EventType, FeatureSpec, RecordSpec, Timeline
from ehrsatz.arrays.operations import Array
from ehrsatz.arrays.records import Records

__all__ = ["Array", "Bins", "EventType", "FeatureSpec", "RecordSpec", "Records", "Timeline"]
