"""Benchmarks of a model's published form (the baseline, "plain") against fineseg's ("ours")."""
