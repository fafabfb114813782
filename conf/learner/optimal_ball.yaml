_target_: milgpu.learners.OptimalBall
scale: minmax
positive: null
space:
  scale: [minmax, standard]
