_target_: milgpu.learners.MIWrapper
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
estimator: null
scale: null
positive: null
random_state: ${seed}
pooling: mean
space:
  pooling: [mean, geometric, max]
