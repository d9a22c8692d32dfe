"""UDUN with the authors' order of operations: the baseline of `fineseg benchmark`."""

from torch import Tensor, nn

from fineseg.models.layers import resize_like


class UpsampleFirstMaskStep(nn.Module):
    """Upsamples the mask feature first, so that MSA's 1×1 convolutions run at the larger size."""

    def __init__(self, step: nn.Module) -> None:
        super().__init__()
        self.step = step

    def forward(self, mask: Tensor, guide: Tensor, structure: Tensor) -> Tensor:
        upsampled = resize_like(mask, structure)
        return self.step(upsampled, upsampled if guide is mask else guide, structure)
