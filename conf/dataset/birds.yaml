_target_: milgpu.fetch
name: birds
species: BRCR
