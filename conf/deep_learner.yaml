# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
epochs: 30
batch_size: 8
lr: 0.0005
weight_decay: 0.0001
optimizer: adam
schedule: null
warmup: 0
clip: null
augment: null
hidden: [256, 128]
dropout: 0.5
encoder: null
max_instances: null
sample: null
validation: auto
patience: 10
monitor: loss
callbacks: []
init_from: null
freeze: null
class_weight: null
precision: auto
compile: false
members: 1
random_state: ${seed}
survival_loss: cox
intervals: 4
scale: auto
target: null
positive: null
threshold: auto
space:
  lr: {low: 0.0001, high: 0.003, log: true}
  weight_decay: {low: 1.0e-05, high: 0.01, log: true}
  dropout: [0.0, 0.25, 0.5]
