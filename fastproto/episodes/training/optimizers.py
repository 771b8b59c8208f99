"""The optimisers and schedules of a run: the user's, or the defaults."""

from numbers import Real
from typing import Any

from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from fastproto.checkpoint.structure import is_fastprotos
from fastproto.episodes.training.optim import LazySGD
from fastproto.models import Model
from fastproto.settings.training import TrainingConfig


def make_optimizers(model: Model, config: TrainingConfig) -> list[Optimizer]:
    """By default a pretrained encoder gets AdamW, and all else gets SGD."""
    parameters = [x for x in model.parameters() if x.requires_grad]
    if not parameters:
        return []
    if config.optimizer is not None:
        optimizer = config.optimizer if isinstance(config.optimizer, Optimizer) else config.optimizer(parameters)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must return a torch.optim.Optimizer, got {type(optimizer).__name__}")
        if set(parameters).isdisjoint(x for group in optimizer.param_groups for x in group["params"]):
            raise ValueError("optimizer has none of the parameters of the model that is being trained")
        return [optimizer]
    pretrained = [x for x in model.encoder.pretrained_parameters() if x.requires_grad]
    pretrained_set = set(pretrained)  # a list would compare tensors by their values
    others = [x for x in parameters if x not in pretrained_set]
    optimizers: list[Optimizer] = []
    if others:
        # A user's own model may read rows of the table that are not in its batch.
        words = model.encoder.word_table() if is_fastprotos(type(model)) else None
        table = words.weight if words is not None and words.weight.requires_grad else None
        optimizers.append(LazySGD(others, config.learning_rate, config.weight_decay, table))
    if pretrained:
        optimizers.append(AdamW(pretrained, config.encoder_learning_rate, fused=True))
    return optimizers


def make_schedule(optimizer: Optimizer, model: Model, config: TrainingConfig, steps: int) -> Any:
    if config.schedule is None:
        return LambdaLR(optimizer, lambda step: model.recipe.rate_factor(step, steps))
    schedule = config.schedule(optimizer, steps)
    if not all(hasattr(schedule, method) for method in ("step", "state_dict", "load_state_dict")):
        raise TypeError(f"schedule must return a scheduler of torch.optim.lr_scheduler, got {type(schedule).__name__}")
    return schedule


def summary(owner: Any, settings: list[dict[str, Any]]) -> str:
    """A new optimiser's or scheduler's class and numbers, by which a resumed run is known to be the same."""

    def is_numeric(value: Any) -> bool:
        if isinstance(value, list | tuple | dict):
            return len(value) > 0 and all(map(is_numeric, value))
        return isinstance(value, Real) and not isinstance(value, bool)

    numbers = [
        f"{name}={value}"
        for group in settings
        for name, value in group.items()
        if is_numeric(value) and not name.startswith("_")
    ]
    return f"{type(owner).__name__}({', '.join(numbers)})"
