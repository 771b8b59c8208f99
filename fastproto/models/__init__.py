"""Encoders, heads, and whole models, each of which is an encoder and a head."""

from fastproto.models.encoders.base import Encoder
from fastproto.models.encoders.cnn import CNNEncoder
from fastproto.models.encoders.images import ImageEncoder
from fastproto.models.encoders.pretrained import PretrainedEncoder
from fastproto.models.encoders.vectors import VectorEncoder
from fastproto.models.explanation import Explanation
from fastproto.models.heads.attention import HAPNHead, HATTHead
from fastproto.models.heads.base import Head
from fastproto.models.heads.context import ContextAttentionHead
from fastproto.models.heads.cosine import CosineHead
from fastproto.models.heads.deep_emd import DeepEMDHead
from fastproto.models.heads.dn4 import DN4Head
from fastproto.models.heads.frn import FRNHead
from fastproto.models.heads.logistic import LogisticHead
from fastproto.models.heads.mahalanobis import MahalanobisHead
from fastproto.models.heads.mean import ProtoHead
from fastproto.models.heads.nearest import NearestHead
from fastproto.models.heads.prepared import PreparedClasses
from fastproto.models.heads.ridge import RidgeHead
from fastproto.models.heads.subspace import SubspaceHead
from fastproto.models.heads.transductive import BDCSPNHead, LaplacianShotHead, PTMAPHead, TIMHead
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
    "BDCSPNHead",
    "CNNEncoder",
    "ContextAttentionHead",
    "CosineHead",
    "DN4Head",
    "DeepEMDHead",
    "Encoder",
    "Explanation",
    "FRNHead",
    "HAPNHead",
    "HATTHead",
    "Head",
    "ImageEncoder",
    "LaplacianShotHead",
    "LogisticHead",
    "MahalanobisHead",
    "Model",
    "NearestHead",
    "PTMAPHead",
    "PreparedClasses",
    "PretrainedEncoder",
    "ProtoCATT",
    "ProtoHATT",
    "ProtoHead",
    "ProtoNet",
    "RidgeHead",
    "SubspaceHead",
    "TIMHead",
    "VectorEncoder",
    "WhitenedHead",
    "register",
]
