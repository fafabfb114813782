_target_: milgpu.fetch
name: elephant
