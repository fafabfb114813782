"""Run by `test_triton.py`, each in a process of its own, since Triton picks its interpreter on import."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton

from milgpu.solvers.kernels import Gram
from milgpu.solvers.svm import _checked_batch, cuda, solve_svm, triton_smo
from milgpu.solvers.svm.batch import SVMSolution
from tests.solvers.problems import KERNELS, noisy


def interpret():
    """A working set smaller than a program's width, and a problem larger than a working set."""
    for n, kernels, C in ((30, KERNELS, 0.3), (280, KERNELS[:1], 0.05)):
        _, y, points = noisy(n)
        grams = [Gram(points, kernel) for kernel in kernels]
        costs = C * (np.arange(n) % 15 > 0)
        batch = _checked_batch(grams, y, costs, 1e-3)
        start = np.zeros_like(batch.y)
        beta, products = cuda.solve(batch, start, 1e-3, 2**30, lambda done: None, triton_smo.solve_working_sets)
        by_triton = SVMSolution.certify(batch, beta, products, 1e-3)
        by_cpu = solve_svm(grams, y, costs)
        assert by_triton.converged.all()
        assert np.abs(by_triton.beta.sum(1)).max() < 1e-12
        np.testing.assert_allclose(by_triton.scores, by_cpu.scores, atol=0.01)
        np.testing.assert_allclose(by_triton.objective, by_cpu.objective, rtol=1e-5)


def compile_for_cards():
    """The signature comes from Triton's own reading of a real call's arguments, as it would on a card."""
    calls = []

    class Recorder:
        def __getitem__(self, grid):
            return lambda *arguments, **options: calls.append((arguments, options))

    function = triton_smo.smo_kernel
    triton_smo.smo_kernel = Recorder()
    vector = torch.zeros(2, 256, dtype=torch.float64)
    triton_smo.solve_working_sets(torch.zeros(2, 256, 256), vector, vector, vector, vector, vector[:, 0])
    ((arguments, options),) = calls
    for architecture in (80, 90):
        target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
        backend = triton.compiler.make_backend(target)
        bind = triton.runtime.jit.create_function_from_signature(function.signature, function.params, backend)
        parsed, signature, constants, attributes = function._pack_args(backend, options, *bind(*arguments, **options))
        source = triton.compiler.ASTSource(function, signature, constants, attributes)
        kernel = triton.compile(source, target=target, options=vars(parsed))
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder, "smo.cubin")
            cubin.write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        print(f"sm_{architecture}", re.search(r"REG:\d+ STACK:\d+", usage)[0])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
