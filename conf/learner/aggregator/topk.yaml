_target_: milgpu.nn.TopKAggregator
k: 3
