_target_: milgpu.learners.Thresholded
method: budget
level: 0.1 # the share of all the bags that is to be flagged
cv: 5
random_state: ${seed}
