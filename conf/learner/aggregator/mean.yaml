_target_: milgpu.nn.MeanAggregator
probabilities: false
