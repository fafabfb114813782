_target_: milgpu.fetch
name: uci_mi
table: diabetes # or adult, spam, tictactoe, transfusion
positives: 1
size: 2
