defaults: [sil_vs_mi, _self_]
sival_pairs: 0
datasets:
  digit_3: {_target_: milgpu.fetch, name: digits, digit: 3, positives: 3, size: 6}
  digit_8: {_target_: milgpu.fetch, name: digits, digit: 8, positives: 3, size: 6}
  digit_9: {_target_: milgpu.fetch, name: digits, digit: 9, positives: 3, size: 6}
candidates: 4
folds: 3
inner_folds: 2
