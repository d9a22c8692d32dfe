"""Fine and fast segmentation for MMSegmentation."""

import os

import lazy_loader

__version__ = "0.1.0"

# Disable OpenVINO's and ONNX Runtime's telemetry. This must be set before they are imported,
# and another library may import them before fineseg does.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

# The names in `__init__.pyi` are imported on first access, so that `import fineseg` is fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
