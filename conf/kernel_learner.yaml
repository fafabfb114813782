C: 1.0
kernel: rbf
gamma: scale
degree: 3
coef0: 0.0
class_weight: null
tol: 1e-3
scale: standard
positive: null
space: # the ranges of Doran and Ray (2014)
  gamma: {low: 1e-6, high: 10.0, log: true}
  C: {low: 1e-2, high: 1e5, log: true}
