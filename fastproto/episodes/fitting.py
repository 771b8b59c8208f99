"""The training loop: it steps, reports and saves, and takes up a run where it was last saved."""

import dataclasses
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastproto.episodes.checkpoint import Checkpoint, read_state, reading
from fastproto.episodes.metrics import Entry, Metrics
from fastproto.episodes.stepping import Stepper


class Fit:
    """`checkpoint` holds the stepper's model, and the run's settings. Only the team's first process writes.

    Args:
        validate: gives a report's further figures; "val_accuracy" decides which weights `keep_best` keeps.
        overwrite: whether `out` may already hold a checkpoint.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        stepper: Stepper,
        validate: Callable[[int, float], Entry],
        keep_best: bool,
        out: Path | None,
        overwrite: bool,
    ) -> None:
        self.checkpoint, self.stepper, self.validate, self.keep_best = checkpoint, stepper, validate, keep_best
        self.out, self.overwrite, self.saved = out, overwrite, 0
        self.metrics = Metrics(out, overwrite) if out is not None and stepper.team.rank == 0 else None
        self.history: list[Entry] = []
        self.losses: list[float] = []  # since the last report
        self.unread_losses: list[Tensor] = []  # of the steps after those, still on the device
        self.best: dict[str, Tensor] = {}

    def resume(self, stored: Checkpoint, state: dict[str, Tensor]) -> None:
        with reading(self.out or ""):
            self.stepper.load_state(state)
            self.history, self.losses = list(stored.training["history"]), state["losses"].tolist()
        self.best = stored.model.state_dict() if self.keep_best and self.history else {}
        self.saved = self.stepper.done

    def run(self, rate: Callable[[int], float], report_every: int, save_every: int, advance: Callable[[], Any]) -> None:
        steps, saves = self.checkpoint.training["steps"], self.out is not None
        with self._saying_what_is_saved(), _interruptions(saves and self.stepper.team.size == 1) as interrupted:
            for step in range(self.stepper.done + 1, steps + 1):
                self.unread_losses.append(self.stepper.step(rate(step - 1)))
                if self.unread_losses[0].is_cpu:
                    self._read_losses()
                advance()
                if step % report_every == 0 or step == steps:
                    self._report()
                if saves and step < steps and (interrupted or (save_every and step % save_every == 0)):
                    self._save_unfinished()
                    if interrupted:
                        raise KeyboardInterrupt
            self.stepper.finish()
            if self.best:
                self.checkpoint.model.load_state_dict(self.best)
            self.checkpoint.training = self._record()
            self._save(self.checkpoint, None)

    def _best_step(self) -> int:
        return int(max(self.history, key=lambda entry: entry["val_accuracy"])["step"])

    def _read_losses(self) -> None:
        """This waits for a GPU, so there it is left until a report or a save."""
        if not self.unread_losses:
            return
        first_step = self.stepper.done - len(self.unread_losses) + 1
        of_each_process = self.stepper.team.gather(torch.stack(self.unread_losses).tolist())
        self.unread_losses.clear()
        for step, shares in enumerate(zip(*of_each_process, strict=True), first_step):
            loss = sum(shares)
            if not math.isfinite(loss):
                raise ValueError(f"the loss became {loss} at step {step}; try a lower --learning-rate")
            self.losses.append(loss)

    def _report(self) -> None:
        self._read_losses()
        step, loss = self.stepper.done, sum(self.losses) / len(self.losses)
        with self.stepper.optimizer.caught_up():
            self._refuse_nan()
            self.history.append({"step": step, "loss": loss, **self.validate(step, loss)})
            if self.keep_best and self._best_step() == step:
                self.best = self.checkpoint.describe()[1]
        self.losses.clear()
        if self.metrics:
            self.metrics.log(self.history)

    def _refuse_nan(self) -> None:
        """The loss would show it a step later, and by then it could have been saved."""
        if not all(x.isfinite().all() for x in self.checkpoint.model.parameters() if x.requires_grad):
            raise ValueError(f"the weights became NaN or inf by step {self.stepper.done}; try a lower --learning-rate")

    def _record(self) -> dict[str, Any]:
        done = self.stepper.done
        return self.checkpoint.training | {
            "history": self.history,
            "steps_done": done,
            "weights_step": self._best_step() if self.best else done,
        }

    def _save_unfinished(self) -> None:
        self._read_losses()
        self._refuse_nan()
        state = self.stepper.state() | {"losses": torch.tensor(self.losses, dtype=torch.float64)}
        with self.stepper.optimizer.caught_up():
            self._save(dataclasses.replace(self.checkpoint, training=self._record()), state)

    def _save(self, checkpoint: Checkpoint, state: dict[str, Tensor] | None) -> None:
        if self.out is not None and self.metrics:
            self.out.mkdir(parents=True, exist_ok=True)
            checkpoint.save(self.out, self.overwrite, state=state, weights=self.best or None)
            self.overwrite, self.saved = True, self.stepper.done
            self.metrics.draw(self.history)

    @contextmanager
    def _saying_what_is_saved(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, OSError, ValueError) as error:
            if not self.saved:
                raise
            kept = f"{self.out} holds the checkpoint of step {self.saved}"
            if isinstance(error, ValueError):
                raise ValueError(f"{error}; {kept}") from None
            kept += ", and --resume continues from it"
            if isinstance(error, OSError):
                raise OSError(error.errno, f"{error.strerror or error}; {kept}", error.filename) from None
            raise KeyboardInterrupt(kept) from None


def stored_run(out: Path, new: Checkpoint) -> tuple[Checkpoint, dict[str, Tensor] | None]:
    """What `out` holds, if it is the run that `new` describes, and its state, unless it has finished."""
    encoder = new.model.encoder
    stored = Checkpoint.load(out, encoder.settings["name"] if encoder.kind == "pretrained" else None)
    was, asked = ({"model": x.model.name, **x.training, **x.model.settings} for x in (stored, new))
    for name, value in asked.items():
        if name not in was:
            raise ValueError(f"cannot resume {out}: its checkpoint does not record its {name}")
        if was[name] != value:
            data = name in ("classes", "data", "val_data", "vocabulary_size")
            change = "on other data" if data else f"with {name} {was[name]}, not {value}"
            raise ValueError(f"cannot resume {out}: it was trained {change}; --resume needs the same arguments")
    return stored, read_state(out)


@contextmanager
def _interruptions(wanted: bool) -> Iterator[list[int]]:
    """A first Ctrl-C is only noted in the list, so that the step can end and be saved. A second one interrupts."""
    noted: list[int] = []
    usual = signal.default_int_handler
    if not wanted or threading.current_thread() != threading.main_thread() or signal.getsignal(signal.SIGINT) != usual:
        yield noted
        return

    def note(number: int, _: object) -> None:
        noted.append(number)
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, note)
    try:
        yield noted
    finally:
        signal.signal(signal.SIGINT, usual)
    if noted:  # during the last step
        raise KeyboardInterrupt
