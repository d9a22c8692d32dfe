"""Weights files and checkpoints. Loading one never executes code from it."""
