_target_: milgpu.nn.SoftmaxAggregator
alpha: 1.0
probabilities: false
