_target_: milgpu.learners.SimpleMI
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
estimator: null
summary: mean
random_state: ${seed}
scale: null
target: null
positive: null
threshold: auto
space:
  summary: [mean, midrange, minmax]
