_target_: milgpu.learners.RIPPERMI
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
optimisations: 2
folds: 3
prune: true
random_state: ${seed}
scale: null
target: null
positive: null
threshold: auto
space:
  optimisations: [0, 2, 5]
  folds: [2, 3, 5]
