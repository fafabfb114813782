_target_: milgpu.learners.CitationKNN
k: 3
citers: null
scale: minmax
positive: null
space:
  k: [1, 3, 5, 7]
