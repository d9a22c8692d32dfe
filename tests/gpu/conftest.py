import pytest

from fineseg.utils.devices import is_gpu, resolve_device


@pytest.fixture(scope="session", autouse=True)
def gpu():
    """Return the GPU device, or skip the tests in this directory if there is none."""
    device = resolve_device()
    if not is_gpu(device):
        pytest.skip("There is no GPU.")
    return device
