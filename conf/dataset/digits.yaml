_target_: milgpu.fetch
name: digits
digit: 9
positives: 2
size: 10
random_state: ${seed}
