_target_: milgpu.learners.OneSided
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
scale: standard
positive: null
planes: 100
random_state: ${seed}
space:
  planes: [0, 10, 100]
