defaults: [/logistic_learner@_here_, _self_]
_target_: milgpu.learners.MILR
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
link: noisy_or
alpha: 3.5
