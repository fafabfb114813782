_target_: milgpu.learners.Calibrated
method: sigmoid
cv: 5
random_state: ${seed}
