_target_: milgpu.learners.OptimalBall
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
threshold: auto
scale: auto_minmax
target: null
positive: null
space:
  scale: [auto_minmax, auto]
