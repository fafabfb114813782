defaults: [/deep_learner@_here_, _self_]
_target_: milgpu.learners.TransMIL
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
heads: 8
landmarks: 128
ordered: false
lr: 0.0002
hidden: [256]
dropout: 0.1
