defaults: [/logistic_learner@_here_, _self_]
_target_: milgpu.learners.SILLogistic
