_target_: milgpu.learners.SILForest
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
pooling: mean
trees: 300
min_samples_leaf: 3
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
  pooling: [mean, max]
