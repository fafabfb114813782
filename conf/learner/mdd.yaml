_target_: milgpu.learners.MDD
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
max_starts: 64
max_iter: 100
random_state: ${seed}
scale: auto
target: null
positive: null
threshold: auto
space:
  max_iter: [10, 30, 100]
