defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.MISVMBag
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
init: both
epsilon: 0.1
max_iter: 200
landmarks: null
random_state: ${seed}
