_target_: milgpu.learners.SimpleMI
estimator: null # C4.5
summary: mean
scale: null
positive: null
random_state: ${seed}
space:
  summary: [mean, midrange, minmax]
