_target_: milgpu.learners.Thresholded
method: precision
level: 0.9 # the share of the flagged bags that is to be positive
cv: 5
random_state: ${seed}
