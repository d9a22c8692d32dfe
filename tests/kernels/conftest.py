import pytest


@pytest.fixture
def interpreter(monkeypatch):
    """Run the kernels in Triton's interpreter, like TRITON_INTERPRET=1 but for one test."""
    triton = pytest.importorskip("triton", minversion="3.8")
    from fineseg.ops.kernels import programs

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for name, value in list(vars(programs).items()):
        if isinstance(value, triton.JITFunction):
            monkeypatch.setattr(programs, name, triton.jit(value.fn))
