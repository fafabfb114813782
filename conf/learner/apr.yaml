_target_: milgpu.learners.APR
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
margin: 1.0
tau: 0.999
epsilon: 0.01
starts: 4
scale: null
target: null
positive: null
threshold: auto
space:
  tau: [0.99, 0.999, 0.9999]
  epsilon: {low: 0.002, high: 0.02, log: true}
