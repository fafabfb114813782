defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.MISMO
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
normalize: true
epsilon: 0.1
landmarks: null
random_state: ${seed}
