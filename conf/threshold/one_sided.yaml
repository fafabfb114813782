_target_: milgpu.learners.Thresholded
method: one_sided
quantile: 1.0
cv: 5
random_state: ${seed}
