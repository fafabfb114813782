_target_: milgpu.fetch
name: tiger
