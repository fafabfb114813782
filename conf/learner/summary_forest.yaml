_target_: milgpu.learners.SummaryForest
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
quantiles: 7
trees: 300
min_samples_leaf: 1
max_features: auto
max_rows: 20000
random_state: ${seed}
scale: auto
target: null
positive: null
threshold: auto
space:
  min_samples_leaf: [1, 2, 5, 10]
  max_features: [auto, 0.1, 0.3]
