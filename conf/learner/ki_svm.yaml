defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.KISVM
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
gap: 0.02
max_iter: 200
