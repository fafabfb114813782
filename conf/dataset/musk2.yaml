_target_: milgpu.fetch
name: musk2
