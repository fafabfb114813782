defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.MICA
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
max_iter: 200
landmarks: null
random_state: ${seed}
