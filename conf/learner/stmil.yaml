defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.StMIL
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
transduction: 0.1
max_iter: 200
class_weight: balanced
space:
  gamma: {low: 1.0e-06, high: 10.0, log: true}
  C: {low: 0.01, high: 100000.0, log: true}
  transduction: [0.01, 0.1, 1.0]
