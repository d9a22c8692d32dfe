"""UDUN: binary segmentation with fine detail.

Names follow the paper. HR0 is the large input, HR1..HR5 are its backbone feature maps, and LR1..LR5
those of the small input. T are trunk features and D structure features. Lists run coarse to fine.
"""

import fineseg.parts  # noqa: F401
from udun.backbone import DualSizeBackbone
from udun.head import UDUNHead
from udun.labels import TrunkStructureLabels
from udun.neck import UnionEncoder
from udun.structure import StructureDecoder
from udun.trunk import SummedTrunk, TrunkDecoder
from udun.union import AddAggregation, ConcatAggregation, GatedAggregation, UnionDecoder

__all__ = [
    "AddAggregation",
    "ConcatAggregation",
    "DualSizeBackbone",
    "GatedAggregation",
    "StructureDecoder",
    "SummedTrunk",
    "TrunkDecoder",
    "TrunkStructureLabels",
    "UDUNHead",
    "UnionDecoder",
    "UnionEncoder",
]
