_target_: milgpu.fetch
name: fox
