"""MPDNet: real-time semantic segmentation.

Names follow the paper: R1..R4 are the backbone's stages, and LC1..LC4 are a path's feature maps.
P paths of C channels run as one tensor of P·C channels, ordered by path. K is the class count.
"""

import fineseg.parts  # noqa: F401
from mpdnet.edges import EdgeHead
from mpdnet.head import MPDHead
from mpdnet.laterals import PlainLateral, SeparableLateral
from mpdnet.neck import MultiPathNeck

__all__ = ["EdgeHead", "MPDHead", "MultiPathNeck", "PlainLateral", "SeparableLateral"]
