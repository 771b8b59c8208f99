"""Heads, which classify vectors from any encoder, and whole models, which classify sentences."""

from fastproto.models.base_encoder import VectorEncoder
from fastproto.models.catt import ContextAttentionHead, ProtoCATT
from fastproto.models.encoder import CNNEncoder
from fastproto.models.hapn import HAPN, HAPNHead
from fastproto.models.hatt import HATTHead, ProtoHATT
from fastproto.models.head import Head
from fastproto.models.mlman import MLMAN
from fastproto.models.model import Model
from fastproto.models.prepared import PreparedClasses
from fastproto.models.pretrained import PretrainedEncoder
from fastproto.models.proto import ProtoHead, ProtoNet
from fastproto.models.subspace import SubspaceHead
from fastproto.models.whitened import WhitenedHead

MODELS: dict[str, type[Model]] = {model.name: model for model in (ProtoNet, ProtoCATT, ProtoHATT, HAPN, MLMAN)}

__all__ = [
    "HAPN",
    "MLMAN",
    "MODELS",
    "CNNEncoder",
    "ContextAttentionHead",
    "HAPNHead",
    "HATTHead",
    "Head",
    "Model",
    "PreparedClasses",
    "PretrainedEncoder",
    "ProtoCATT",
    "ProtoHATT",
    "ProtoHead",
    "ProtoNet",
    "SubspaceHead",
    "VectorEncoder",
    "WhitenedHead",
]
