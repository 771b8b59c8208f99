"""What is trained, and what each run is tested on."""

from typing import Any, NamedTuple

from fastproto.models import MODELS

NOISES = (0.0, 0.1, 0.3, 0.5)
NOISY = ("proto", "catt", "hatt", "hapn")
ABLATIONS = {
    "hatt": ("instance_attention", "feature_attention"),
    "hapn": ("word_attention", "instance_attention", "feature_attention"),
    "mlman": ("inconsistency_loss",),
}
# A step of these two costs in proportion to the queries, so the short schedule gives them fewer.
_SHORT_EPISODES: dict[str, dict[str, int]] = {"hapn": {"queries": 2}, "mlman": {"way": 5, "queries": 2}}


class Run(NamedTuple):
    model: str
    shot: int = 5
    noise: float = 0.0
    without: str = ""
    seed: int = 0

    @property
    def name(self) -> str:
        noise = f"-noise{100 * self.noise:.0f}" * bool(self.noise)
        without = f"-no-{self.without}" * bool(self.without)
        seed = f"-seed{self.seed}" * bool(self.seed)
        return f"{self.model}-{self.shot}shot{noise}{without}{seed}".replace("_", "-")

    @property
    def ways(self) -> tuple[int, ...]:
        return (5,) if self.noise or self.without else (5, 10)

    def training(self, steps: int | None) -> dict[str, Any]:
        """Keywords of `train`, for one-episode steps, or for the published schedule if `steps` is None."""
        short = {} if steps is None else {"steps": steps, "batch": 1, **_SHORT_EPISODES.get(self.model, {})}
        settings = {self.without: False} if self.without else {}
        episodes = {"shot": self.shot, "noise": self.noise, "val_noise": self.noise, "seed": self.seed}
        return {**episodes, "settings": settings, **short}

    def testing(self, way: int, episodes: int, full: bool) -> dict[str, Any]:
        """Keywords of `evaluate`. MLMAN matches every query with every class token by token, so it gets fewer."""
        fewer = self.model == "mlman" and not full
        size = {"episodes": max(2, episodes // (2 if way == 5 else 5)), "queries": 1} if fewer else {}
        return {"way": way, "shot": self.shot, "noise": self.noise, "episodes": episodes, **size}


RUNS = [
    *(Run(model) for model in MODELS),
    *(Run(model, shot) for model, shot in [("proto", 1), ("mlman", 1), ("proto", 10), ("hatt", 10)]),
    *(Run(model, noise=noise) for model in NOISY for noise in NOISES[1:]),
    *(Run(model, without=part) for model in reversed(ABLATIONS) for part in ABLATIONS[model]),
]
