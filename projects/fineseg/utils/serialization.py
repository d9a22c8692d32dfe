"""Stored keys of dataclass fields, so that renaming a field changes no file, hash or option."""

from collections.abc import Mapping
from dataclasses import field, fields, is_dataclass
from typing import Any

_METADATA_KEY = "stored_key"


def stored_field(key: str, **field_options: Any) -> Any:
    """Declare a dataclass field that is serialized as `key`. Other fields are not serialized."""
    return field(metadata={_METADATA_KEY: key}, **field_options)


def get_stored_keys(cls: Any) -> dict[str, str]:
    """Map each stored key of the dataclass `cls` to its field name, in declaration order."""
    return {
        dataclass_field.metadata[_METADATA_KEY]: dataclass_field.name
        for dataclass_field in fields(cls)
        if _METADATA_KEY in dataclass_field.metadata
    }


def to_stored(instance: Any) -> dict[str, Any]:
    """Like `dataclasses.asdict`, but with stored keys in place of field names."""
    keys = get_stored_keys(instance)
    return {key: _convert_value(getattr(instance, name)) for key, name in keys.items()}


def from_stored[T](cls: type[T], values: Mapping[str, Any]) -> T:
    """Build `cls` from `values` by stored key. The caller converts nested values.

    An unknown key is passed on unchanged, so that the constructor raises `TypeError` for it.
    """
    names = get_stored_keys(cls)
    return cls(**{names.get(key, key): value for key, value in values.items()})


def _convert_value(value: Any) -> Any:
    if is_dataclass(value):
        return to_stored(value)
    if isinstance(value, dict):
        return {key: _convert_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_value(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_convert_value(item) for item in value)
    return value
