defaults: [sample_complexity, _self_]
gammas: [0.1, 0.03, 0.01]
trials: 30
test_size: 2000
