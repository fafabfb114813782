"""Training networks on unpadded bags, alone or in stacks, and scoring bags with them."""

from milgpu.training.structure import can_stack
from milgpu.training.trainer import Callback, StepCallback, Trainer

__all__ = ["Callback", "StepCallback", "Trainer", "can_stack"]
