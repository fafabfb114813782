defaults: [sil_vs_mi, _self_]
sival_pairs: 0
bird_bags: 60
datasets:
  hockey: {_target_: milgpu.fetch, name: hockey}
  spam_210: {_target_: milgpu.fetch, name: uci_mi, table: spam, positives: 2, size: 10}
