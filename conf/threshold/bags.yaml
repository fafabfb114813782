_target_: milgpu.learners.Thresholded
method: bags
cv: 5
random_state: ${seed}
