defaults: [/deep_learner@_here_, _self_]
_target_: milgpu.learners.SmMIL
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
steps: 10
attention_width: 128
gated: true
