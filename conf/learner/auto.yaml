_target_: milgpu.learners.Auto
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
goal: bags
effort: normal
portfolio: null
cv: null
scale: auto
target: null
positive: null
random_state: ${seed}
threshold: auto
space:
  scale: [auto, minmax, robust]
