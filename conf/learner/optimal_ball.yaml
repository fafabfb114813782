_target_: milgpu.learners.OptimalBall
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
scale: auto_minmax
target: null
positive: null
threshold: auto
space:
  scale: [auto_minmax, auto]
