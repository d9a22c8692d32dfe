"""Module attribute names are state_dict keys: renaming one breaks stored weights."""

import hashlib
from contextlib import nullcontext

import torch
from mmengine import Config, DefaultScope
from mmseg.registry import MODELS

from contracts.helpers import assert_matches_snapshot
from toys import ROOT


def summarize_state_dict(config_path):
    cfg = Config.fromfile(config_path)
    with DefaultScope.overwrite_default_scope("mmseg"), torch.device("meta"):
        state_dict = MODELS.build(cfg.model).state_dict()
    shapes = sorted(f"{key} {list(tensor.shape)}" for key, tensor in state_dict.items())
    digest = hashlib.sha256("\n".join(shapes).encode()).hexdigest()
    return {"key_count": len(shapes), "digest": digest[:16]}


def test_state_dict_keys_and_shapes_match_snapshot(monkeypatch):
    # Some constructors run a forward pass, and autocast rejects the meta device.
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    paths = (ROOT / "configs").glob("[!_]*/[!_]*.py")
    summaries = {path.stem: summarize_state_dict(path) for path in paths}
    assert_matches_snapshot("state_dicts", summaries)
