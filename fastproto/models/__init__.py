"""Heads, which classify vectors from any encoder, and whole models, which classify sentences."""

from fastproto.models.encoder import CNNEncoder
from fastproto.models.hatt import HATTHead, ProtoHATT
from fastproto.models.head import Head, PreparedClasses
from fastproto.models.model import Model
from fastproto.models.proto import ProtoHead, ProtoNet

MODELS: dict[str, type[Model]] = {model.name: model for model in (ProtoNet, ProtoHATT)}

__all__ = [
    "MODELS",
    "CNNEncoder",
    "HATTHead",
    "Head",
    "Model",
    "PreparedClasses",
    "ProtoHATT",
    "ProtoHead",
    "ProtoNet",
]
