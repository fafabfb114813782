hidden: [256, 128]
dropout: 0.5
encoder: null
epochs: 30
batch_size: 8
lr: 5e-4
weight_decay: 1e-4
max_instances: null
validation: auto
patience: 10
class_weight: null
precision: auto
compile: false
scale: standard
positive: null
random_state: ${seed}
space:
  lr: {low: 1e-4, high: 3e-3, log: true}
  weight_decay: {low: 1e-5, high: 1e-2, log: true}
  dropout: [0.0, 0.25, 0.5]
