"""Torch modules for unpadded bags: instance scorers, bag aggregators, and the network made of the two."""

from milgpu.nn.aggregators import (
    Aggregator,
    LogSumExpAggregator,
    MaxAggregator,
    MeanAggregator,
    NoisyOrAggregator,
    SoftmaxAggregator,
)
from milgpu.nn.network import BagNetwork
from milgpu.nn.scorers import LinearScorer, MLPScorer

__all__ = [
    "Aggregator",
    "BagNetwork",
    "LinearScorer",
    "LogSumExpAggregator",
    "MLPScorer",
    "MaxAggregator",
    "MeanAggregator",
    "NoisyOrAggregator",
    "SoftmaxAggregator",
]
