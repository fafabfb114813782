_target_: milgpu.learners.BlumKalai
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
C: 0.1
noise: auto
tol: 1.0e-07
max_iter: 2000
scale: auto
target: null
positive: null
threshold: auto
space:
  C: {low: 0.0001, high: 10.0, log: true}
  noise: [sizes, fitted]
