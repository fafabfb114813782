_target_: milgpu.nn.NoisyOrAggregator
