"""The training loop: it steps, reports and saves, and takes up a run where it was last saved."""

import dataclasses
import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastproto.arguments import argument
from fastproto.checkpoint import Checkpoint
from fastproto.checkpoint.errors import reporting_damage
from fastproto.checkpoint.folder import Tensors, storable, to_json
from fastproto.episodes.evaluation.report import capped_in_words
from fastproto.episodes.training.history import Entry
from fastproto.episodes.training.interrupts import deferred_interrupt
from fastproto.episodes.training.migrations import migrated_state, shuffles_queries
from fastproto.episodes.training.record import check_same_run
from fastproto.episodes.training.run_folder import RunFolder
from fastproto.episodes.training.state import load_state, optimisation_state, state_of
from fastproto.episodes.training.stepper import Stepper
from fastproto.episodes.training.validation import Validation
from fastproto.scoring.progress import progress_bar
from fastproto.settings.training import TrainingConfig

_EPISODES_TO_INSPECT = 1000


class Trainer:
    """Runs a `Stepper` to its end. `record` says what run this is. Only the first process prints and writes."""

    def __init__(
        self, stepper: Stepper, validation: Validation | None, config: TrainingConfig, record: dict[str, Any]
    ) -> None:
        self.stepper = stepper
        self.model = stepper.model
        self.validation = validation
        self.config = config
        self.checkpoint = Checkpoint(stepper.model, training=record)
        self.out = None if config.out is None else Path(config.out)
        self.is_first = stepper.group.rank == 0
        self.folder = RunFolder(self.out, config.overwrite, config.resume) if self.out and self.is_first else None
        self.saved_step = 0
        self.history: list[Entry] = []
        self.losses: list[float] = []  # since the last report
        self.unread_losses: list[Tensor] = []  # of the steps after those, still on the device
        self.best_weights: Tensors | None = None
        if self.out is not None:  # what cannot be saved fails now, and not after the work
            to_json(self.checkpoint.describe()[0])
            optimisation_state(stepper)

    def run(self, announcement: str) -> Checkpoint:
        stepper = self.stepper
        if self.config.resume and self._resume_and_tell_if_finished():
            logging.getLogger("fastproto").info("%s has already finished its %d steps", self.out, stepper.steps)
            return self.checkpoint
        can_save_on_interrupt = self.out is not None and stepper.group.size == 1
        with (
            progress_bar(stepper.steps, "step", self.config.progress and self.is_first, stepper.done) as self.bar,
            self._saying_what_is_saved(),
            deferred_interrupt(can_save_on_interrupt) as interrupted,
        ):
            self._say(announcement + (f"; from step {stepper.done}" if stepper.done else ""))
            if capped := round(_EPISODES_TO_INSPECT * stepper.sampler.share_capped(_EPISODES_TO_INSPECT)):
                self._say(capped_in_words(capped, _EPISODES_TO_INSPECT))
            while stepper.done < stepper.steps:
                self._step()
                is_save_due = self.config.save_every and stepper.done % self.config.save_every == 0
                if self.out is not None and stepper.done < stepper.steps and (is_save_due or interrupted.is_set()):
                    self._save_unfinished()
                    if interrupted.is_set():
                        raise KeyboardInterrupt
            self._finish()
        return self.checkpoint

    def _resume_and_tell_if_finished(self) -> bool:
        out = self.out
        assert out is not None
        stored = None
        if self.folder is not None:
            stored = self.folder.stored_run(lambda x: check_same_run(out, x, self.model, self.checkpoint.training))
        stored, *_ = self.stepper.group.gather(stored)
        if stored is None:
            return False
        with reporting_damage(out):
            if stored.state is None:
                self.stepper.finish()
                self.model.load_state_dict(stored.weights)
                self.checkpoint.training = stored.description["training"]
                return True
            load_state(self.stepper, migrated_state(stored.state, self.stepper))
            self.stepper.shuffles = shuffles_queries(stored.description["training"])
            self.history = list(stored.description["training"]["history"])
            self.losses = stored.state["losses"].tolist()
        if self.config.keep == "best" and self.history:
            self.best_weights = stored.weights
        self.saved_step = self.stepper.done
        return False

    def _say(self, text: str) -> None:
        if self.config.progress and self.is_first:
            self.bar.write(text, file=sys.stderr)

    def _step(self) -> None:
        loss = self.stepper.step()
        self.unread_losses.append(loss)
        if loss.is_cpu:
            self._read_losses()
        self.bar.update()
        if self.stepper.done % self.config.val_every == 0 or self.stepper.done == self.stepper.steps:
            self._report()

    def _read_losses(self) -> None:
        """This waits for a GPU, so there it is left until a report or a save."""
        if not self.unread_losses:
            return
        first_step = self.stepper.done - len(self.unread_losses) + 1
        of_each_process = self.stepper.group.gather(torch.stack(self.unread_losses).tolist())
        self.unread_losses.clear()
        for step, shares in enumerate(zip(*of_each_process, strict=True), first_step):
            loss = sum(shares)
            if not math.isfinite(loss):
                raise ValueError(f"the loss became {loss} at step {step}; {self._remedy_for_nan()}")
            self.losses.append(loss)

    def _refuse_nan_weights(self) -> None:
        """The loss would show them a step later, and by then they could have been saved."""
        if not all(x.isfinite().all() for x in self.stepper.parameters):
            raise ValueError(f"the weights became NaN or inf by step {self.stepper.done}; {self._remedy_for_nan()}")

    def _remedy_for_nan(self) -> str:
        return f"try a lower {argument('learning_rate') if self.config.optimizer is None else 'rate in the optimizer'}"

    def _report(self) -> None:
        self._read_losses()
        entry = {"step": self.stepper.done, "loss": sum(self.losses) / len(self.losses)}
        text = f"step {entry['step']}: loss {entry['loss']:.3f}"
        self.losses.clear()
        self.history.append(entry)
        with self.stepper.up_to_date():
            self._refuse_nan_weights()
            if self.validation is not None:
                report = self.validation(self.stepper.group)
                entry["val_accuracy"] = report.accuracy
                text += f", validation {report.accuracy_in_words()} ({report.way}-way {report.shot}-shot)"
            if self.config.keep == "best" and self._best_step() == self.stepper.done:
                self.best_weights = storable(self.model.state_dict())
        self.stepper.report_to_schedules(entry["loss"], entry.get("val_accuracy"))
        self._say(text)
        if self.folder is not None:
            self.folder.log(self.history)

    def _best_step(self) -> int:
        return int(max(self.history, key=lambda entry: entry["val_accuracy"])["step"])

    def _record_so_far(self) -> dict[str, Any]:
        done = self.stepper.done
        weights_step = done if self.best_weights is None else self._best_step()
        progress = {"history": self.history, "steps_done": done, "weights_step": weights_step}
        return self.checkpoint.training | progress | {"shuffles_queries": self.stepper.shuffles}

    def _save_unfinished(self) -> None:
        self._read_losses()
        self._refuse_nan_weights()
        state = state_of(self.stepper) | {"losses": torch.tensor(self.losses, dtype=torch.float64)}
        with self.stepper.up_to_date():
            if self.folder is not None:
                unfinished = dataclasses.replace(self.checkpoint, training=self._record_so_far())
                self.folder.save_unfinished(unfinished, state, self.best_weights, self.history)
                self.saved_step = self.stepper.done

    def _finish(self) -> None:
        self.stepper.finish()
        if self.best_weights is not None:
            self.model.load_state_dict(self.best_weights)
        self.checkpoint.training = self._record_so_far()
        if self.folder is not None:
            self.folder.save_finished(self.checkpoint, self.best_weights, self.history)

    @contextmanager
    def _saying_what_is_saved(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.folder is not None:
                self.folder.drop_unsaved()
            if not self.saved_step or not isinstance(error, KeyboardInterrupt | OSError | ValueError):
                raise
            place = self.out if self.folder is None else self.folder.work
            saved = f"{place} holds the checkpoint of step {self.saved_step}"
            if isinstance(error, ValueError):
                raise ValueError(f"{error}; {saved}") from error
            saved += f", and {argument('resume', True)} continues from it"
            if isinstance(error, OSError):
                raise OSError(error.errno, f"{error.strerror or error}; {saved}", error.filename) from None
            raise KeyboardInterrupt(saved) from None
