# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
C: 1.0
kernel: rbf
gamma: scale
degree: 3
coef0: 0.0
class_weight: null
tol: 0.001
scale: auto
target: null
positive: null
threshold: auto
space:
  gamma: {low: 1.0e-06, high: 10.0, log: true}
  C: {low: 0.01, high: 100000.0, log: true}
