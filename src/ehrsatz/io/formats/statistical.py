"""SPSS, Stata and SAS files."""

from ehrsatz.io.formats.statistical_reader import CATALOG_SUFFIX, StatisticalReader
from ehrsatz.io.formats.statistical_writer import StatisticalWriter
from ehrsatz.io.protocols import Format

SPSS = Format("SPSS", StatisticalReader(), StatisticalWriter())
COMPRESSED_SPSS = Format("SPSS", StatisticalReader(), StatisticalWriter(), is_selectable=False)
STATA = Format("Stata", StatisticalReader(), StatisticalWriter())
SAS = Format("SAS", StatisticalReader(), sidecar_suffixes=(CATALOG_SUFFIX,))
SAS_TRANSPORT = Format("SAS", StatisticalReader(), StatisticalWriter())
