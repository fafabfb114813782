_target_: milgpu.learners.MIWrapper
estimator: null # C4.5
pooling: mean
scale: null
positive: null
random_state: ${seed}
space:
  pooling: [mean, geometric, max]
