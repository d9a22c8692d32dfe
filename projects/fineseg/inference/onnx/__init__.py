"""ONNX graph export and rewriting. Only `tracing` imports torch directly.

Each step starts from the network graph, which maps `images` (N×H×W×3 RGB floats from 0 to 255) to
`logits` (N×C×h×w). `passes` prepares it for the CPU backends, and `wrapping` for export.
"""

INPUT_NAME, OUTPUT_NAME = "images", "logits"
WRAPPER_NODE_PREFIX = "around_"  # the name prefix of the nodes that `wrapping` adds
