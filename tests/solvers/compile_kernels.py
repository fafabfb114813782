"""Compiles every Triton kernel for some cards, and prints what each uses. It runs without `TRITON_INTERPRET`.

The signatures come from Triton's own reading of real calls' arguments, as they would on a card.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton

from milgpu.solvers.kernels import Gram
from milgpu.solvers.svm import triton_smo
from milgpu.solvers.svm.fused import rounds
from tests.solvers.problems import KERNELS, noisy, whole_part


def recorded_launches():
    launches = []
    triton.runtime.JITFunction.run = lambda kernel, *args, grid, warmup, **options: launches.append(
        (kernel, args, options)
    )
    rounds.ROUNDS_PER_SYNC = 1
    _, y, points = noisy()
    parts = [whole_part([Gram(points, kernel)], y, 1.0) for kernel in KERNELS]
    rounds.StoredRounds(parts).run(np.arange(len(parts)))
    for part in parts:
        rounds.StreamedRounds([part]).run(np.arange(1))
    vector = torch.zeros(2, 256, dtype=torch.float64)
    triton_smo.solve_working_sets(torch.zeros(2, 256, 256), vector, vector, vector, vector, vector[:, 0])
    return launches


def usage(function, arguments, options, architecture):
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    backend = triton.compiler.make_backend(target)
    bind = triton.runtime.jit.create_function_from_signature(function.signature, function.params, backend)
    parsed, signature, constants, attributes = function._pack_args(backend, options, *bind(*arguments, **options))
    source = triton.compiler.ASTSource(function, signature, constants, attributes)
    kernel = triton.compile(source, target=target, options=vars(parsed))
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return re.search(r"REG:\d+ STACK:\d+", report)[0]


if __name__ == "__main__":
    for launch in recorded_launches():
        print(launch[0].__name__, usage(*launch, int(sys.argv[1])))
