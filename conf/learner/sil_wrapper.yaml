_target_: milgpu.learners.SILWrapper
estimator:
  _target_: sklearn.ensemble.RandomForestClassifier
scale: standard
positive: null
random_state: ${seed}
space:
  estimator__min_samples_leaf: [1, 2, 5, 10]
