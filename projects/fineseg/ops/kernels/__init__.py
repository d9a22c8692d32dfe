"""Triton kernels for inference, and the graph pass that inserts them into a network.

The torch modules remain the only definition: `fusion` traces them, after `fuse_segmentor`, and
replaces the patterns that it supports. `FINESEG_TRITON=1` enables this on a GPU. Tested with Triton
3.8.
"""
