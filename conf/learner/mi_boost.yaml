_target_: milgpu.learners.MIBoost
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
estimator: null
scale: null
positive: null
random_state: ${seed}
rounds: 10
space:
  rounds: [10, 30, 100]
