_target_: milgpu.nn.LogSumExpAggregator
r: 1.0
