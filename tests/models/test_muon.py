import copy

import pytest
import torch
from torch import nn

from fineseg.engine.optimizers import MuonAdamW, orthogonalize_

OPTIMIZER_KWARGS = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1}


def orthogonalize(matrices):
    """Return orthogonalized `matrices`, scaled to singular values of about 1."""
    result = matrices.clone()
    orthogonalize_([result])
    return result / (0.2 * max(matrices.shape[1:]) ** 0.5)


def build_model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)]
    return nn.Sequential(*layers, nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 1, 1))


def run_step(model, optimizer, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=generator)
    optimizer.step()


@pytest.mark.parametrize("shape", [(8, 72), (40, 6), (16, 30)])
def test_orthogonalize_keeps_singular_vectors_and_normalizes_values(shape):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    matrices[1] *= 1e4
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalize(matrices) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert torch.allclose(core, values.diag_embed(), atol=1e-4)
    assert values.min() > 0.65 and values.max() < 1.25
    assert not orthogonalize(torch.zeros(1, *shape)).any()


@pytest.mark.parametrize("seed", range(6))
def test_singular_values_follow_newton_schulz_at_any_rank(seed):
    generator = torch.Generator().manual_seed(seed)
    rank = 2**seed
    matrix = torch.randn(48, rank, generator=generator) @ torch.randn(
        rank, 200, generator=generator
    )
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = (left * values) @ right
    assert torch.allclose(orthogonalize(matrix[None])[0].double(), expected, atol=2e-4)


def test_only_muon_group_matrices_differ_from_adamw():
    model, reference = build_model(), build_model()
    groups = [{"params": model[0].parameters(), "muon": False}, {"params": model[1:].parameters()}]
    optimizers = (
        MuonAdamW(groups, **OPTIMIZER_KWARGS),
        torch.optim.AdamW(reference.parameters(), **OPTIMIZER_KWARGS),
    )
    for seed in range(3):
        run_step(model, optimizers[0], seed)
        run_step(reference, optimizers[1], seed)
    expected = reference.state_dict()
    different_keys = [
        key for key, value in model.state_dict().items() if not value.equal(expected[key])
    ]
    assert different_keys == ["1.weight", "2.weight"]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_two_steps_match_formula(memory_format):
    model = build_model().to(memory_format=memory_format)
    optimizer, expected = (
        MuonAdamW(model.parameters(), **OPTIMIZER_KWARGS),
        model[2].weight.detach().clone(),
    )
    momentum = 0
    for _ in range(2):
        gradient = torch.randn(8, 8, 3, 3)
        model[1].weight.grad, model[2].weight.grad = torch.randn(8, 8, 3, 3), gradient.clone()
        optimizer.step()
        momentum = 0.9 * momentum + 0.1 * gradient
        update = orthogonalize((0.9 * momentum + 0.1 * gradient).reshape(1, 8, 72))
        expected = expected * 0.999 - 0.01 * 0.2 * 72**0.5 * update.reshape(8, 8, 3, 3)
    assert torch.allclose(model[2].weight, expected, atol=1e-6)


@pytest.mark.parametrize("optimizer_class", [MuonAdamW, torch.optim.AdamW])
def test_resumes_from_muon_and_adamw_state(optimizer_class):
    model = build_model()
    original_optimizer = optimizer_class(model.parameters(), **OPTIMIZER_KWARGS)
    run_step(model, original_optimizer, 0)
    resumed = copy.deepcopy(model)
    resumed_optimizer = MuonAdamW(resumed.parameters())
    resumed_optimizer.load_state_dict(copy.deepcopy(original_optimizer.state_dict()))
    run_step(model, original_optimizer, 1)
    run_step(resumed, resumed_optimizer, 1)
    assert resumed[1].bias.equal(model[1].bias)
    momenta = (
        resumed_optimizer.state[resumed[1].weight]["exp_avg"],
        original_optimizer.state[model[1].weight]["exp_avg"],
    )
    assert torch.allclose(*momenta)
    assert resumed[1].weight.equal(model[1].weight) == (optimizer_class is MuonAdamW)


@pytest.mark.parametrize("clip", [False, True])
def test_grad_scaler_preserves_updates_and_skips_overflow(clip):
    models = build_model(), build_model()
    scaled, unscaled = (MuonAdamW(m.parameters(), **OPTIMIZER_KWARGS, fused=True) for m in models)
    scaler, images = torch.amp.GradScaler("cpu", init_scale=1024), torch.randn(2, 3, 12, 12)
    for overflows in (True, False, True, False):
        scaled.zero_grad()
        scaler.scale(models[0](images).square().mean()).backward()
        if overflows:
            models[0][1].weight.grad[0, 0] = torch.nan
        else:
            unscaled.zero_grad()
            models[1](images).square().mean().backward()
            unscaled.step()
        if clip:
            scaler.unscale_(scaled)
        scaler.step(scaled)
        scaler.update()
        torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
