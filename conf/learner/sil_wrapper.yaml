_target_: milgpu.learners.SILWrapper
estimator:
  _target_: sklearn.ensemble.RandomForestClassifier
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
random_state: ${seed}
scale: auto
target: null
positive: null
threshold: auto
space:
  estimator__min_samples_leaf: [1, 2, 5, 10]
