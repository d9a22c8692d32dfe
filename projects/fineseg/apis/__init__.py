"""The Python API. `fineseg.inference` has prediction and export, and `fineseg.scoring` scoring."""
