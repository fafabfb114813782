_target_: milgpu.learners.MIBoost
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
estimator: null
rounds: 10
random_state: ${seed}
threshold: auto
scale: null
target: null
positive: null
space:
  rounds: [10, 30, 100]
