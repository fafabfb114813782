_target_: milgpu.learners.MDD
max_starts: 64
max_iter: 100
scale: standard
positive: null
random_state: ${seed}
space:
  max_iter: [10, 30, 100]
