_target_: milgpu.learners.TLD
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
smoothing: 0.05
scale: auto
target: null
positive: null
threshold: auto
space:
  smoothing: {low: 0.001, high: 1.0, log: true}
