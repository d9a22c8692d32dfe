"""A regular package, because ONNX Runtime's quantizer puts a `metrics` module on `sys.path`."""
