defaults: [/deep_learner@_here_, _self_]
_target_: milgpu.learners.CLAM
attention_width: 128
multi_branch: false
k: 8
bag_weight: 0.7
subtyping: false
