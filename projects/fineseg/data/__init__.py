"""Datasets on disk: layout detection, label schema, validation and splits."""
