"""The known data standards."""

from ehrsatz.io.standards import cbioportal, meds, mimic, omop, redcap, sdtm
from ehrsatz.io.standards.protocol import Standard

# The first that applies is used.
STANDARDS: tuple[Standard, ...] = (
    cbioportal.CbioportalStandard(),
    meds.MedsStandard(),
    omop.OmopStandard(),
    mimic.MimicStandard(),
    sdtm.SdtmStandard(),
    redcap.RedcapStandard(),
)
