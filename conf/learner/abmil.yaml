defaults: [/deep_learner@_here_, _self_]
_target_: milgpu.learners.ABMIL
attention_width: 128
gated: true
