_target_: milgpu.learners.MIWrapper
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
estimator: null
pooling: mean
random_state: ${seed}
scale: null
target: null
positive: null
threshold: auto
space:
  pooling: [mean, geometric, max]
