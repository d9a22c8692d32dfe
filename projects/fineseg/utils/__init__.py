"""General utilities: devices, the OpenMMLab stack, concurrency, tables and measurement."""
