_target_: milgpu.learners.OneSided
planes: 100
scale: standard
positive: null
random_state: ${seed}
space:
  planes: [0, 10, 100]
