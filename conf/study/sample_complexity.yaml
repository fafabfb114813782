_target_: milgpu.studies.sample_complexity.run
gammas: [0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001, 0.0005, 0.0002, 0.0001]
noises: [constant, varying]
trials: 100
test_size: 10000
target: 0.95
C: 1.0
