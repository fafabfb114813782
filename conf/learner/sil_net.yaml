defaults: [/deep_learner@_here_, {scorer: mlp}, _self_]
_target_: milgpu.learners.SILNet
