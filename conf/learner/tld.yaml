_target_: milgpu.learners.TLD
smoothing: 0.05
scale: standard
positive: null
space:
  smoothing: {low: 1e-3, high: 1.0, log: true}
