_target_: milgpu.fetch
name: musk1
