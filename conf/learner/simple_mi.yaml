_target_: milgpu.learners.SimpleMI
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
estimator: null
scale: null
positive: null
random_state: ${seed}
summary: mean
space:
  summary: [mean, midrange, minmax]
