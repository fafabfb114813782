_target_: milgpu.fetch
name: gaussian
gamma: 0.1
noise: constant # or varying
n_bags: 2000
size: 1
random_state: ${seed}
