defaults: [/deep_learner@_here_, _self_]
_target_: milgpu.learners.Conjunctive
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
attention_width: 128
gated: true
