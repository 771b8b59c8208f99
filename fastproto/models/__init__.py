"""Encoders, heads, and whole models, each of which is an encoder and a head."""

from fastproto.models.encoders.base import Encoder
from fastproto.models.encoders.cnn import CNNEncoder
from fastproto.models.encoders.pretrained import PretrainedEncoder
from fastproto.models.encoders.vectors import VectorEncoder
from fastproto.models.explanation import Explanation
from fastproto.models.heads.attention import HAPNHead, HATTHead
from fastproto.models.heads.base import Head
from fastproto.models.heads.context import ContextAttentionHead
from fastproto.models.heads.mean import ProtoHead
from fastproto.models.heads.nearest import NearestHead
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.models.heads.ridge import RidgeHead
from fastproto.models.heads.subspace import SubspaceHead
from fastproto.models.heads.whitened import WhitenedHead
from fastproto.models.model import Model
from fastproto.models.networks.catt import ProtoCATT
from fastproto.models.networks.hapn import HAPN
from fastproto.models.networks.hatt import ProtoHATT
from fastproto.models.networks.mlman import MLMAN
from fastproto.models.networks.proto import ProtoNet
from fastproto.models.registry import HEADS, MODELS, register

__all__ = [
    "HAPN",
    "HEADS",
    "MLMAN",
    "MODELS",
    "CNNEncoder",
    "ContextAttentionHead",
    "Encoder",
    "Explanation",
    "HAPNHead",
    "HATTHead",
    "Head",
    "Model",
    "NearestHead",
    "PreparedClasses",
    "PretrainedEncoder",
    "ProtoCATT",
    "ProtoHATT",
    "ProtoHead",
    "ProtoNet",
    "RidgeHead",
    "SubspaceHead",
    "VectorEncoder",
    "WhitenedHead",
    "register",
]
