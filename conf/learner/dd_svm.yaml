_target_: milgpu.learners.DDSVM
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
C: 10.0
max_starts: 32
max_iter: 15
distinct: 0.05
random_state: ${seed}
gamma: scale
sharpness: 0.0625
class_weight: null
epsilon: 0.1
tol: 0.001
scale: auto
target: null
positive: null
threshold: auto
space:
  C: {low: 0.1, high: 1000.0, log: true}
  sharpness: {low: 0.015625, high: 4.0, log: true}
