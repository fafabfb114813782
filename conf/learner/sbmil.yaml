defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.SbMIL
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
eta: null
class_weight: balanced
space:
  gamma: {low: 1.0e-06, high: 10.0, log: true}
  C: {low: 0.01, high: 100000.0, log: true}
  eta: [0.05, 0.1, 0.2, 0.4, 0.7]
