"""All that a run's later steps depend on, to the last bit, as a flat dict of tensors."""

import json
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto.checkpoint.folder import Tensors, storable
from fastproto.episodes.training.stepper import Stepper

_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "counter": lambda pairs: Counter(dict(pairs))}


def state_of(stepper: Stepper) -> Tensors:
    """Every process of the group must call it."""
    state = {"done": torch.tensor(stepper.done)}
    state |= {f"model.{name}": x for name, x in stepper.model.state_dict().items()}
    for rank, generators in enumerate(stepper.group.gather(_generators(stepper.model.encoder.device))):
        state |= {f"random.{rank}.{name}": x for name, x in generators.items()}
    return storable(state | optimisation_state(stepper))


def optimisation_state(stepper: Stepper) -> Tensors:
    return flattened([owner.state_dict() for owner in (*stepper.optimizers, *stepper.schedules)])


def flattened(states: list[dict[str, Any]]) -> Tensors:
    """The optimisers' and schedulers' nested states. Their tensors stand apart, and all else is one JSON text."""
    tensors: list[Tensor] = []
    outline = _outline(states, tensors)
    state = {f"optimisation.{number}": x for number, x in enumerate(tensors)}
    state["optimisation.outline"] = torch.frombuffer(bytearray(json.dumps(outline).encode()), dtype=torch.uint8)
    return state


def load_state(stepper: Stepper, state: Tensors) -> None:
    stepper.done = int(state["done"])
    stepper.model.load_state_dict(under("model.", state))
    tensors = under("optimisation.", state)
    states = _filled_in(json.loads(tensors["outline"].numpy().tobytes()), tensors)
    for owner, own_state in zip((*stepper.optimizers, *stepper.schedules), states, strict=True):
        owner.load_state_dict(own_state)
    stepper.adopt_loaded_state()
    _set_generators(under(f"random.{stepper.group.rank}.", state), stepper.model.encoder.device)


def _set_generators(stored: Tensors, device: torch.device) -> None:
    """Another kind of device has a generator whose state is of another size, or has none. It then keeps its seed."""
    torch.set_rng_state(stored["cpu"])
    present = _generators(device)
    if "device" in stored and "device" in present and stored["device"].shape == present["device"].shape:
        torch.get_device_module(device).set_rng_state(stored["device"], device)


def _generators(device: torch.device) -> Tensors:
    generators = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        generators["device"] = torch.get_device_module(device).get_rng_state(device)
    return generators


def under(prefix: str, state: Tensors) -> Tensors:
    return {name.removeprefix(prefix): x.clone() for name, x in state.items() if name.startswith(prefix)}


def _outline(value: Any, tensors: list[Tensor]) -> Any:
    """JSON for a nested value, whose tensors are moved to the list. A resumed run brings its own functions."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, dict):
        pairs = [[_outline(key, tensors), _outline(x, tensors)] for key, x in value.items() if not callable(x)]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_outline(x, tensors) for x in value]}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"the state of the optimizer or the schedule holds a {type(value).__name__}, which cannot be saved")


def _filled_in(outline: Any, tensors: Tensors) -> Any:
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "tensor":
        return tensors[str(content)]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_filled_in(x, tensors) for x in content)
    return _MAPPINGS[kind]([(_filled_in(key, tensors), _filled_in(x, tensors)) for key, x in content])  # type: ignore[operator]
