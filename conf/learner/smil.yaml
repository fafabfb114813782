defaults: [/kernel_learner@_here_, _self_]
_target_: milgpu.learners.SMIL
# Written by `python -m milgpu.cli.configs` from the class. Change the class, not these lines.
class_weight: balanced
