"""The default learners on twelve tasks with true instance labels, beside what an analyst would do with LightGBM.

Each figure is a mean over three folds. `--task` and `--peer` choose tasks and learners. It needs the public data.

aggregates   LightGBM on each bag's least, mean and greatest values and its size. An instance is a bag of one.
inherited    LightGBM on instances that take their bags' labels. A bag scores as its best instance.
"""
