defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.MISMO
normalize: true
