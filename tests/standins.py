"""Stub predictors with exactly known outputs, for testing the code around a network."""

from pathlib import Path

from fineseg.checkpoint.metadata import ModelMetadata, Preprocessing
from fineseg.inference.predictor import Predictor


class RedChannelBackend:
    """Predicts red as the probability, or red // 100 as the class with green as its confidence."""

    summary, in_flight = "the red channel, on the CPU", 1

    def __init__(self, is_binary):
        self.is_binary, self.calls, self.on_call = is_binary, 0, lambda: None

    def __call__(self, rgb):
        self.on_call()
        self.calls += 1
        return rgb[..., 0].copy() if self.is_binary else rgb[..., 0] // 100

    def predict_with_confidence(self, rgb):
        return self(rgb), rgb[..., 1].copy()


def build_stub_predictor(classes=("background", "thing"), value_range=None, **fields):
    preprocessing = Preprocessing((64, 64), False, (0, 0, 0), (1, 1, 1), value_range=value_range)
    description = ModelMetadata({}, preprocessing, classes, [], len(classes) == 2, **fields)
    return Predictor(RedChannelBackend(description.is_binary), description)


def patch_predictor(monkeypatch, *args, **fields):
    """Make `fineseg predict w` use `build_stub_predictor`, and return its backend."""
    predictor = build_stub_predictor(*args, **fields)
    Path("w").write_text("weights")

    def load(*_, value_range=None, **__):
        return Predictor(predictor.engine, predictor.description, value_range)

    monkeypatch.setattr("fineseg.inference.batch.load", load)
    return predictor.engine


def read_visible_files(directory):
    """Return the content of each non-hidden file, by relative path."""
    names = (path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file())
    return {
        name.as_posix(): (directory / name).read_bytes()
        for name in sorted(names)
        if not name.as_posix().startswith(".") and not name.name.startswith(".")
    }
