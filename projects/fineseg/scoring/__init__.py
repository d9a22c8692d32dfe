"""Scoring directories of saved predictions, and the resulting tables, figures and report."""

import lazy_loader

# Names in `__init__.pyi` are imported on first access, to reduce the start-up time of `score`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
