_target_: milgpu.learners.MIBoost
estimator: null # a stump
rounds: 10
scale: null
positive: null
random_state: ${seed}
space:
  rounds: [10, 30, 100]
