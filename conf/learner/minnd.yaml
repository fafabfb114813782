_target_: milgpu.learners.MINND
k: 3
smoothing: 1.0
scale: minmax
positive: null
space:
  k: [1, 3, 5, 7]
