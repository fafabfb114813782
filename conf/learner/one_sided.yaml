_target_: milgpu.learners.OneSided
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
planes: 100
random_state: ${seed}
scale: auto
target: null
positive: null
threshold: auto
space:
  planes: [0, 10, 100]
