_target_: milgpu.learners.MINND
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
k: 3
smoothing: 1.0
scale: auto_minmax
target: null
positive: null
threshold: auto
space:
  k: [1, 3, 5, 7]
