"""The optimized networks match their published forms, in float64."""

import copy
from functools import cache

import pytest
import torch

from fineseg.benchmark.context import BenchmarkContext, BenchmarkOptions, to_published_model
from fineseg.benchmark.training import build_training_batch, build_training_model
from fineseg.catalog import load_config
from fineseg.models.deploy import encode_decode
from fineseg.utils.profiling import count_multiply_adds


@pytest.fixture(scope="module")
def get_context(tmp_path_factory):
    options = BenchmarkOptions("cpu", image_size=(90, 120), train_size=(50, 140))
    return cache(
        lambda name: BenchmarkContext(load_config(name), options, tmp_path_factory.mktemp("s"))
    )


def run_backward(model, data):
    """Return the losses and the input gradient, which depends on every layer."""
    batch = model.double().data_preprocessor(copy.deepcopy(data), True)
    images = batch["inputs"].double().requires_grad_()
    losses = model(images, batch["data_samples"], mode="loss")
    model.parse_losses(losses)[0].backward()
    return losses, images.grad


def get_gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize(
    ("name", "size", "giga_multiply_adds"),
    [("udun_r50", (1024, 1024), 140.2), ("mpdnet_r50", (768, 1536), 117.1)],
)
def test_baseline_multiply_adds_match_the_paper(get_context, name, size, giga_multiply_adds):
    """Counted at 1/4 of the height and width, which is exactly 1/16 of the multiply-adds."""
    model, image = (
        to_published_model(get_context(name).model),
        torch.zeros(1, 3, size[0] // 4, size[1] // 4),
    )
    actual = 16 * count_multiply_adds(lambda: encode_decode(model, image)) / 1e9
    assert actual == pytest.approx(giga_multiply_adds, abs=0.1)


@pytest.mark.parametrize("recompute", [False, True])
def test_udun_trains_as_published(get_context, recompute):
    context = get_context("udun_r18")
    torch.manual_seed(0)
    context.model.neck.detail.project.bias.data.normal_()
    baseline, optimized, data = (
        build_training_model(context, True),
        build_training_model(context, False),
        build_training_batch(context),
    )
    optimized.decode_head.recompute = recompute
    torch.testing.assert_close(
        run_backward(optimized, data), run_backward(baseline, data), rtol=1e-8, atol=1e-10
    )
    torch.testing.assert_close(
        get_gradients(optimized), get_gradients(baseline), rtol=1e-8, atol=1e-9
    )
    torch.testing.assert_close(list(optimized.buffers()), list(baseline.buffers()))


def test_mpdnet_trains_as_published(get_context):
    context = get_context("mpdnet_r18")
    baseline, optimized, data = (
        build_training_model(context, True),
        build_training_model(context, False),
        build_training_batch(context),
    )
    assert len(baseline.neck.necks) == 4
    torch.testing.assert_close(
        run_backward(optimized, data), run_backward(baseline, data), rtol=1e-8, atol=1e-10
    )
    path_gradients = zip(*map(get_gradients, baseline.neck.necks), strict=True)
    torch.testing.assert_close(get_gradients(optimized.neck), list(map(torch.cat, path_gradients)))
