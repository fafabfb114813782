# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
C: 1.0
class_weight: null
tol: 1.0e-06
max_iter: 2000
survival_loss: cox
intervals: 4
scale: auto
target: null
positive: null
threshold: auto
space:
  C: {low: 0.001, high: 100.0, log: true}
