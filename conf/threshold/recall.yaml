_target_: milgpu.learners.Thresholded
method: recall
level: 0.9 # the share of the positive bags that is to be found
cv: 5
random_state: ${seed}
