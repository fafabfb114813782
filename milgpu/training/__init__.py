"""Training networks on unpadded bags, alone or in stacks, and scoring bags with them."""

from milgpu.training.structure import can_stack
from milgpu.training.trainer import Callback, Trainer

__all__ = ["Callback", "Trainer", "can_stack"]
