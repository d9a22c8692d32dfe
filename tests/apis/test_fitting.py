"""Adapting a config to a checkpoint whose layers differ from the config's."""

import pytest
import torch
from mmseg.registry import MODELS
from safetensors.torch import save_file

from fineseg.catalog import load_config
from fineseg.engine.model_config import adapt_model_to_checkpoint


@pytest.mark.parametrize("in_index", [(0,), (0, 1, 2, 3)])
def test_mpdnet_lite_adapts_to_the_checkpoint_in_index(in_index, tmp_path):
    head_cfg = {**load_config("mpdnet_lite").model.decode_head, "in_index": in_index}
    state_dict = torch.nn.ModuleDict({"decode_head": MODELS.build(head_cfg)}).state_dict()
    save_file(state_dict, tmp_path / "weights.safetensors")
    model_cfg = load_config("mpdnet_lite").model
    adapt_model_to_checkpoint(model_cfg, tmp_path / "weights.safetensors")
    adapted = torch.nn.ModuleDict({"decode_head": MODELS.build(model_cfg.decode_head)})
    assert adapted.state_dict().keys() == state_dict.keys()
