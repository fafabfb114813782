_target_: milgpu.learners.BoostedTrees
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
trees: 1000
learning_rate: 0.15
leaves: 16
min_samples_leaf: 5
max_features: 0.5
r: auto
folds: 5
patience: 40
class_weight: null
random_state: ${seed}
scale: auto
target: null
positive: null
threshold: auto
space:
  learning_rate: {low: 0.05, high: 0.3, log: true}
  leaves: [4, 16, 64]
  max_features: [0.25, 0.5, 1.0]
