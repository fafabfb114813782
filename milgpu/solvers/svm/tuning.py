"""The constants of a round of SMO that both back ends use.

numba freezes these values into its cache: after a change, delete the `__pycache__` beside this file.
"""

WIDTH = 256  # rows of a working set: its float32 block fits a core's L2 cache, and its vectors a few warps' registers
STEPS_PER_ROW = 20  # the most SMO steps of a round, per row of its working set
REDUCTION = 0.1  # a round ends once the KKT gap of its working set has fallen to this fraction
ROUNDS_PER_SYNC = 4  # on a GPU, where the host launches each round

# When SMO gives way to the CPU's active-set method.
CRAWL = 6.0  # SMO steps per moved row, above which a problem counts as ill-conditioned
MOST_BASIC = 3000  # the most free rows for that method, whose basis is a dense float64 matrix

# Under strong regularisation all scores lie within `tol` of each other, and their order would be noise. So the target
# gap is `tol` times the range of the scores, where that range is below 1, but no less than this fraction of `tol`.
LEAST_RANGE = 0.01
