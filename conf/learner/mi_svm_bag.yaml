defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.MISVMBag
init: both # or centroid, sil
max_iter: 200
