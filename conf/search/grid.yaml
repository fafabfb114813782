points: 5 # for each range of the space
folds: 5
