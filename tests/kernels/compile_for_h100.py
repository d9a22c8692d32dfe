"""Compile the kernels for sm_90 without launching them, and print their resource usage."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fineseg.ops.kernels import programs
from fineseg.ops.kernels.launching import SumTerm, add, convolve, resize_and_argmax


class CompileOnlyKernel:
    def __init__(self, kernel):
        self.kernel, self.compiled_hashes = kernel, set()

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **options):
        compiled = self.kernel.warmup(*args, grid=(1,), **options)  # calls `triton.compile`
        if compiled.hash in self.compiled_hashes:
            return
        self.compiled_hashes.add(compiled.hash)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
        print(
            compiled.name,
            re.search(r"REG:\d+ STACK:\d+", usage)[0],
            f"SHARED:{compiled.metadata.shared}",
        )


def patch_kernels_to_compile_only():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    for name in ("add", "convolve", "argmax"):
        setattr(programs, name, CompileOnlyKernel(getattr(programs, name)))


def make_fp16_zeros(*shape):
    return torch.zeros(shape, dtype=torch.float16)


if __name__ == "__main__":
    patch_kernels_to_compile_only()
    x, coarse, gate = (
        make_fp16_zeros(1, 32, 64, 64),
        make_fp16_zeros(1, 32, 32, 32),
        make_fp16_zeros(1, 1, 32, 32),
    )
    residuals = [SumTerm(coarse, relu=True)]
    convolve(
        x.shape,
        [SumTerm(x, gate=gate)],
        make_fp16_zeros(32, 32, 3, 3),
        make_fp16_zeros(32),
        True,
        residuals,
    )
    convolve(
        (1, 16, 64, 64),
        [SumTerm(make_fp16_zeros(1, 4, 64, 64))],
        make_fp16_zeros(16, 4, 3, 3),
        make_fp16_zeros(16),
        True,
    )
    convolve((1, 1, 64, 64), [SumTerm(coarse)], make_fp16_zeros(1, 32, 1, 1), None)
    add(x.shape, [SumTerm(x, make_fp16_zeros(32)), SumTerm(coarse, negated=True)], relu=True)
    resize_and_argmax(make_fp16_zeros(1, 19, 16, 16), (64, 64), False)
