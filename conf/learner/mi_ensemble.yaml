_target_: milgpu.learners.MIEnsemble
estimator:
  _target_: milgpu.learners.MITI
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
members: 25
combine: vote
random_state: ${seed}
threshold: auto
