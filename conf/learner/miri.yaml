_target_: milgpu.learners.MIRI
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
k: 5.0
scale: null
target: null
positive: null
threshold: auto
space:
  k: [1.0, 5.0, 20.0, 80.0]
