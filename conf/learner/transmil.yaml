defaults: [/deep_learner@_here_, _self_]
_target_: milgpu.learners.TransMIL
hidden: [256]
dropout: 0.1
lr: 2e-4
heads: 8
landmarks: 128
ordered: false
