"""GPU code paths on fake tensors, which have a device and a dtype but need no GPU."""

import pytest
import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch._subclasses import FakeTensorMode

from fineseg.catalog import load_config
from fineseg.errors import UserError
from fineseg.utils import devices


@pytest.mark.parametrize("name", ["udun_r18", "mpdnet_r18", "mpdnet_plus"])
def test_losses_are_fp32_gpu_tensors_under_autocast(name, monkeypatch):
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    model_config = load_config(name).model
    model = revert_sync_batchnorm(MODELS.build(model_config)).train()
    output_dtypes, gpu = set(), torch.device("cuda:0")
    model.decode_head.conv_seg.register_forward_hook(lambda *call: output_dtypes.add(call[2].dtype))
    with FakeTensorMode(), torch.no_grad(), torch.autocast("cuda", torch.float16):

        def create_empty(*shape, dtype=torch.uint8):
            return torch.empty(shape, dtype=dtype, device=gpu)

        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        fakes = {
            key: create_empty(*tensor.shape, dtype=tensor.dtype) for key, tensor in tensors.items()
        }
        labels = {
            "gt_sem_seg": create_empty(1, 128, 128),
            "gt_soft_maps": create_empty(3, 128, 128),
        }
        sample = SegDataSample(**{key: PixelData(data=tensor) for key, tensor in labels.items()})
        inputs = (create_empty(2, 3, 128, 128, dtype=torch.float32), [sample] * 2, "loss")
        losses = torch.func.functional_call(model, fakes, inputs)
    assert output_dtypes == {torch.float16}
    assert {(tensor.device, tensor.dtype) for tensor in losses.values()} == {(gpu, torch.float32)}


def test_resolve_device_falls_back_to_cpu_and_adds_gpu_index(monkeypatch):
    monkeypatch.setattr(devices, "_GPU_DRIVERS", (__file__,))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.resolve_device() == "cpu"
    with pytest.raises(UserError, match=r"no device 'cuda' here\. Choose from: cpu\."):
        devices.resolve_device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    requested = (None, "cuda", "cuda:0", "cpu")
    assert [*map(devices.resolve_device, requested)] == ["cuda:1", "cuda:1", "cuda:0", "cpu"]
