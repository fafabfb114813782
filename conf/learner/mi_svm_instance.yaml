defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.MISVMInstance
max_iter: 200
