"""Torch modules for unpadded bags: instance scorers, bag aggregators, and whole networks."""

from milgpu.nn.aggregators import (
    Aggregator,
    LogSumExpAggregator,
    MaxAggregator,
    MeanAggregator,
    NoisyOrAggregator,
    SoftmaxAggregator,
    TopKAggregator,
)
from milgpu.nn.attention import ABMILNetwork, AttentionScorer, ConjunctiveNetwork
from milgpu.nn.clam import CLAMNetwork
from milgpu.nn.dsmil import DSMILNetwork
from milgpu.nn.network import AverageNetwork, BagNetwork, Embeddings, Explanation, MILNetwork, SILNetwork
from milgpu.nn.scorers import LinearScorer, MLPEncoder, MLPScorer
from milgpu.nn.sm import SmMILNetwork
from milgpu.nn.transmil import TransMILNetwork

__all__ = [
    "ABMILNetwork",
    "Aggregator",
    "AttentionScorer",
    "AverageNetwork",
    "BagNetwork",
    "CLAMNetwork",
    "ConjunctiveNetwork",
    "DSMILNetwork",
    "Embeddings",
    "Explanation",
    "LinearScorer",
    "LogSumExpAggregator",
    "MILNetwork",
    "MLPEncoder",
    "MLPScorer",
    "MaxAggregator",
    "MeanAggregator",
    "NoisyOrAggregator",
    "SILNetwork",
    "SmMILNetwork",
    "SoftmaxAggregator",
    "TopKAggregator",
    "TransMILNetwork",
]
