_target_: milgpu.learners.CitationKNN
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
k: 3
citers: null
scale: auto_minmax
target: null
positive: null
threshold: auto
space:
  k: [1, 3, 5, 7]
