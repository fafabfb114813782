defaults: [/deep_learner@_here_, _self_]
_target_: milgpu.learners.DSMIL
attention_width: 128
