_target_: milgpu.learners.MIBoost
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
estimator: null
rounds: 10
random_state: ${seed}
scale: null
target: null
positive: null
threshold: auto
space:
  rounds: [10, 30, 100]
