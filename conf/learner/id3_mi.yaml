_target_: milgpu.learners.ID3MI
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
min_bags: 2
max_depth: null
scale: null
target: null
positive: null
threshold: auto
space:
  min_bags: [1, 2, 5, 10]
  max_depth: [4, 8, 16, null]
