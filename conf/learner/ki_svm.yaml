defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.KISVM
gap: 0.02
max_iter: 200
