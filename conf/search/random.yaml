candidates: 20
folds: 5
