"""Importing this module registers all model-independent components with mmseg."""

# ruff: noqa: F401

import fineseg.checkpoint.io
import fineseg.datasets
import fineseg.engine.hooks.evaluation
import fineseg.engine.runner
import fineseg.evaluation
import fineseg.models
