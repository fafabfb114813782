_target_: milgpu.nn.MaxAggregator
