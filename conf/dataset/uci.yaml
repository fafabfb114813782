_target_: milgpu.fetch
name: uci
table: diabetes # or adult, spam, tictactoe, transfusion
positives: 1
size: 2
part: all
n_bags: null
random_state: ${seed}
