defaults: [/logistic_learner@_here_, _self_]
_target_: milgpu.learners.MILR
link: noisy_or # or softmax, mean
alpha: 3.5
