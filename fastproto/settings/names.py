"""The names that flags take. tests/cli/test_start.py holds those that repeat a table elsewhere equal to it."""

# These two are the registry's own source. A path is below `fastproto.models`.
HEADS = {
    "proto": "heads.mean:ProtoHead",
    "subspace": "heads.subspace:SubspaceHead",
    "whitened": "heads.whitened:WhitenedHead",
    "whitened-subspace": "heads.whitened:whitened_subspace",
    "catt": "heads.context:ContextAttentionHead",
    "nearest": "heads.nearest:NearestHead",
    "ridge": "heads.ridge:RidgeHead",
    "cosine": "heads.cosine:CosineHead",
    "logistic": "heads.logistic:LogisticHead",
    "mahalanobis": "heads.mahalanobis:MahalanobisHead",
    "bd-cspn": "heads.transductive:BDCSPNHead",
    "laplacian-shot": "heads.transductive:LaplacianShotHead",
    "pt-map": "heads.transductive:PTMAPHead",
    "tim": "heads.transductive:TIMHead",
    "dn4": "heads.dn4:DN4Head",
    "frn": "heads.frn:FRNHead",
    "deep-emd": "heads.deep_emd:DeepEMDHead",
}
# These are transductive or take feature maps, so a classifier refuses them.
HEADS_FOR_EPISODES = ("bd-cspn", "laplacian-shot", "pt-map", "tim", "dn4", "frn", "deep-emd")
MODELS = {
    "proto": "networks.proto:ProtoNet",
    "catt": "networks.catt:ProtoCATT",
    "hatt": "networks.hatt:ProtoHATT",
    "hapn": "networks.hapn:HAPN",
    "mlman": "networks.mlman:MLMAN",
}
# The arguments of each model that, set to False, leave out a part of it.
ABLATIONS = {
    "catt": ("context_attention",),
    "hatt": ("instance_attention", "feature_attention"),
    "hapn": ("word_attention", "instance_attention", "feature_attention"),
    "mlman": ("cross_attention", "instance_attention", "inconsistency_loss"),
}
PRECISIONS = ("float32", "bfloat16")
POOLINGS = ("own", "entities")

FORMATS = ["seq-in", "images", "folders", "vectors", "image", "parquet", "xlsx", "jsonl", "fewrel", "json", "rasa"]
FORMATS += ["semeval", "fasttext", "csv", "lines"]
OPS = ["masked_max_pool", "masked_avg_pool", "masked_max_avg_pool", "attention_pool", "conv_max_pool"]
OPS += ["weighted_sqdist", "instance_scores", "multi_cross_scores", "attended_sqdist", "cross_attention"]
OPS += ["nearest_prototypes", "class_scores", "segment_pool", "maxsim", "emd"]
BENCHMARKS = [*OPS, "instance_attention", "paired_cross_attention", "weighted_nearest_prototypes"]
BENCHMARKS += ["nnshot", "tip_adapter", "soft_nearest", "pcnn", "colbert"]
