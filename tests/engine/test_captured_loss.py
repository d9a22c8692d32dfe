"""`CapturedLoss` on the CPU, with graphs that replay recorded operators on fixed tensors."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from mmseg.models import EncoderDecoder
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fineseg.benchmark.context import BenchmarkContext, BenchmarkOptions
from fineseg.benchmark.training import build_training_batch, build_training_model
from fineseg.catalog import load_config
from fineseg.engine import acceleration
from toys import MPDNET_PLUS, UDUN_PLUS


class RecordedGraph(TorchDispatchMode):
    """As in a CUDA graph, a replay runs no Python and overwrites the recorded outputs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, recorded in self.calls:
            outputs = tree_leaves(func(*args, **kwargs))
            for target, output in zip(tree_leaves(recorded), outputs, strict=True):
                if torch.is_tensor(target) and target is not output:
                    target.copy_(output)


class CpuRecorder:
    def __init__(self, model):
        self.model = model

    def warm_up(self, function):
        function()

    def capture(self, function):
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        with RecordedGraph() as graph:
            result = function()
        for buffer, value in zip(self.model.buffers(), buffers, strict=True):
            buffer.data.copy_(value)  # a real capture executes nothing
        return graph, result


@pytest.mark.parametrize("config", [UDUN_PLUS, MPDNET_PLUS], ids=["udun", "mpdnet"])
def test_replays_follow_new_inputs_and_weights_and_accumulate(config, tmp_path, monkeypatch):
    (path := Path(tmp_path, "toy.py")).write_text(config)
    options = BenchmarkOptions("cpu", image_size=(120, 160), train_size=(64, 64))
    context = BenchmarkContext(load_config(path), options, tmp_path)
    eager = build_training_model(context, baseline=False)
    data = eager.data_preprocessor(build_training_batch(context), True)
    images, samples, captured = data["inputs"], data["data_samples"], copy.deepcopy(eager)
    monkeypatch.setattr(acceleration, "GraphRecorder", partial(CpuRecorder, captured))
    loss = acceleration.TensorLoss(captured, partial(EncoderDecoder.loss, captured), "cpu")
    labels = acceleration.stack_labels(samples)
    captured.loss_function = acceleration.CapturedLoss(loss, images, labels)

    results = []
    for model in (eager, captured):
        losses = []
        for step in range(1, 4):
            for sample in samples:
                sample.gt_sem_seg.data[:, :16] = step % 2
            losses.append(model.loss(images / step, samples))
            (step * model.parse_losses(losses[-1])[0]).backward()
            model.decode_head.conv_seg.weight.data.mul_(0.5)
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        results.append((losses, gradients, dict(model.named_buffers())))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
