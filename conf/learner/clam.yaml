defaults: [/deep_learner@_here_, _self_]
_target_: milgpu.learners.CLAM
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
attention_width: 128
multi_branch: false
k: 8
bag_weight: 0.7
subtyping: false
