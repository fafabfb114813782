defaults: [/deep_learner@_here_, {scorer: mlp}, {aggregator: logsumexp}, _self_]
_target_: milgpu.learners.Net
