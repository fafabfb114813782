C: 1.0
class_weight: null
tol: 1e-6
max_iter: 2000
scale: standard
positive: null
space:
  C: {low: 1e-3, high: 1e2, log: true}
