_target_: milgpu.fetch
name: hockey
