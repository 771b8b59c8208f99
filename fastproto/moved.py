"""Keeps the import paths of version 0.1.0 working, for programs and for pickles, which name modules.

Each old module is made on demand, from the public names of the modules that now hold its content.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Both sides are below `fastproto`.
MOVED = {
    "info": ["diagnostics.info"],
    "layer_reference": ["reference.layers"],
    "check": [],
    **{f"check.{name}": [f"diagnostics.{name}"] for name in ("accuracy", "cases", "survey")},
    **{f"ops.{name}": [f"ops.core.{name}"] for name in ("execute", "op", "signature")},
    **{
        f"ops.{name}": [f"ops.layers.{name}"]
        for name in ("bilstm_pool", "dropout", "feature_scores", "hull_bounds", "match_tokens", "word_attention")
    },
    "data.columns": ["data.formats.options", *(f"data.formats.tables.{name}" for name in ("columns", "names", "rows"))],
    "data.delimited": ["data.formats.delimited"],
    "data.embeddings": ["data.formats.embeddings"],
    "data.fewrel": ["data.formats.fewrel"],
    "data.json_tables": ["data.formats.tables.records"],
    "data.semeval": ["data.formats.semeval"],
    "data.vectors": ["data.word_vectors"],
    "data.words": ["data.tokenizer"],
    "models.attended": ["models.heads.attention", "models.networks.attention"],
    "models.base_encoder": ["models.encoders.vectors"],
    "models.catt": ["models.networks.catt"],
    "models.checks": ["models.heads.prepared"],
    "models.encoder": ["models.encoders.cnn"],
    "models.feature_attention": ["models.heads.feature_attention"],
    "models.hapn": ["models.networks.hapn"],
    "models.hatt": ["models.networks.hatt"],
    "models.head": ["models.heads.base"],
    "models.hub": ["models.encoders.hub"],
    "models.hull": ["models.search.hull"],
    "models.matching": ["models.networks.matching"],
    "models.mlman": ["models.networks.mlman"],
    "models.prepared": ["models.heads.prepared"],
    "models.pretrained": ["models.encoders.pretrained"],
    "models.proto": ["models.networks.proto"],
    "models.prototypes": ["models.heads.mean", "models.heads.prepared"],
    "models.pruning": ["models.search.pruning"],
    "models.shortlist": ["models.search.shortlist"],
    "models.subspace": ["models.heads.subspace"],
    "models.vector_cache": ["models.encoders.cache"],
    "models.whitened": ["models.heads.whitened"],
    "episodes.classifier": ["episodes.prediction.classifier"],
    "episodes.grouped": ["episodes.prediction.support_set"],
    "episodes.held_out": ["episodes.prediction.calibration", "episodes.prediction.head_selection"],
    "episodes.inputs": ["data.examples", "episodes.encoding"],
    "episodes.loading": ["episodes.resolving"],
    "episodes.metrics": ["episodes.training.history"],
    "episodes.optimizer": ["episodes.training.optim"],
    "episodes.options": ["arguments", "devices", "episodes.encoding"],
    "episodes.predictor": ["episodes.prediction.predictor"],
    "episodes.processes": ["episodes.distributed"],
    "episodes.report": ["episodes.evaluation.report", "episodes.evaluation.tally"],
    "episodes.sweep": ["episodes.evaluation.sweep", "episodes.evaluation.pictures"],
}

# Old name: new name.
RENAMED = {
    "Grouped": "SupportSet",
    "Layout": "ReadOptions",
    "Metrics": "HistoryFiles",
    "Team": "ProcessGroup",
    "at_least": "check_at_least",
    "checked": "check_call",
    "is_direct": "can_skip_dispatcher",
    "joined": "search_chunks",
    "launched": "is_under_torchrun",
    "map_query": "map_tensors",
    "restricted": "with_others_fixed",
    "rows_of": "gather_rows",
    "settle": "resolve_model",
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "fastproto" or name not in MOVED:
            return None
        return ModuleSpec(fullname, self, is_package=not MOVED[name])

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for successor in MOVED[module.__name__.removeprefix("fastproto.")]:
            content = vars(importlib.import_module(f"fastproto.{successor}"))
            names.update({name: value for name, value in content.items() if not name.startswith("_")})
        for old, new in RENAMED.items():
            if new in names:
                names.setdefault(old, names[new])


def install() -> None:
    sys.meta_path.append(_MovedModules())
