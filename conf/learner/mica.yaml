defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.MICA
max_iter: 200
