"""Compiles every Triton kernel for some cards, and prints what each uses. It runs without `TRITON_INTERPRET`.

The signatures come from Triton's own reading of real calls' arguments, as they would on a card.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton

from milgpu import Bags
from milgpu.runtime.device import has_tf32
from milgpu.solvers.kernels import Gram
from milgpu.solvers.logistic import MOST_FEATURES
from milgpu.solvers.logistic import triton_kernels as logistic_kernels
from milgpu.solvers.logistic.losses import LINKS, SoftmaxLoss
from milgpu.solvers.svm.gpu import rounds
from milgpu.solvers.svm.gpu import state as svm_state
from milgpu.training.triton_dropout import ReluDropout
from tests.solvers.problems import KERNELS, noisy, whole_part


def recorded_launches(architecture):
    torch.cuda.get_device_capability = lambda device: divmod(architecture, 10)
    svm_state.has_tf32 = lambda device: has_tf32(torch.device("cuda"))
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
    launch_logistic_kernels()
    launch_dropout_kernels()
    return launches


def launch_logistic_kernels():
    for size in (5, 100):
        bags = Bags(torch.zeros(2 * size, 1), [size, size])
        for kind in LINKS:
            loss = kind(bags, np.array([True, False]), *[3.5] * (kind is SoftmaxLoss))
            logistic_kernels.expand(loss, torch.zeros(1, 2 * size).double(), torch.ones(1, 2).double())
    for size in (30, MOST_FEATURES + 1):
        rows = torch.zeros(1, size).double()
        names = ["theta", "gradient", "direction", "penalty", "value", "decrement", "share", "scale", "store"]
        state = SimpleNamespace(**dict.fromkeys(names, rows))
        logistic_kernels.take_step(state, rows, logistic_kernels.try_step(state, rows), rows, rows)


def launch_dropout_kernels():
    keys = torch.arange(32)
    for dtype, scale_type in ((torch.bfloat16, torch.float32), (torch.float64, torch.float64)):
        z = torch.zeros(32, 96, dtype=dtype, requires_grad=True)
        ReluDropout.apply(z.clone(), keys, 256, keys[:2, None], torch.ones(2, 1, dtype=scale_type)).sum().backward()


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
    return re.search(r"REG:\d+ STACK:\d+", report)[0] + " TF32" * (".tf32" in kernel.asm["ptx"])


if __name__ == "__main__":
    for launch in recorded_launches(int(sys.argv[1])):
        print(launch[0].__name__, usage(*launch, int(sys.argv[1])))
