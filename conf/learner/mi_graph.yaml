_target_: milgpu.learners.MIGraph
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
C: 10.0
gamma: scale
sharpness: 1.0
class_weight: null
epsilon: 0.1
tol: 0.001
scale: auto
target: null
positive: null
threshold: auto
space:
  C: {low: 0.1, high: 1000.0, log: true}
  sharpness: {low: 0.0625, high: 16.0, log: true}
