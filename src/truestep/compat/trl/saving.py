"""Where checkpoints and uploads differ from those of transformers' Trainer."""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Trainer

from truestep.compat.trl import live
from truestep.compat.trl.config import GRPOConfig
from truestep.compat.trl.hub import from_outbox, write_card
from truestep.compat.trl.journal import Journal
from truestep.engines.storage import load_tensors, save_tensors
from truestep.errors import UserError
from truestep.runs.of_trl import STATE, last_checkpoint

_REFERENCE = "reference"  # in a checkpoint, where it moves


class SavingTrainer(Trainer):
    args: GRPOConfig
    model: Any
    _journal: Journal | None = None  # of the main process, while it trains
    _reference: dict[str, Tensor] | None = None  # that model's values of the trained weights

    def create_model_card(self, model_name: str | None = None, dataset_name: Any = None, tags: Any = None) -> None:
        if self.is_world_process_zero():
            write_card(self.model, self.state.global_step, Path(str(self.args.output_dir)), dataset_name, tags)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self.save_model(_internal_call=True)
        with from_outbox(self.args):
            return super().push_to_hub(*args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        with from_outbox(self.args):
            super()._push_from_checkpoint(checkpoint_folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if live.is_peft(self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            live.load_weights(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        if self._journal:
            self._journal.describe(saved_step=self.state.global_step, best_step=self.state.best_global_step)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.sync_ref_model and self._reference and self.args.should_save:
            save_tensors(self._reference, Path(output_dir, _REFERENCE))

    def _resumed(self, asked: Any, run: Path) -> Path | None:
        """Finds the checkpoint, and loads what of it Trainer does not know."""
        asked = self.args.resume_from_checkpoint if asked is None else asked
        if not asked or str(asked).lower() == "false":
            return None
        checkpoint = last_checkpoint(run) if str(asked).lower() == "true" else Path(asked)
        if not (checkpoint and (checkpoint / STATE).is_file()):
            raise UserError(
                f"resume_from_checkpoint: there is no whole checkpoint in {checkpoint or run}. Name a folder such as "
                "OUTPUT_DIR/checkpoint-500, or leave it out to start anew."
            )
        if self._reference and (checkpoint / _REFERENCE).is_dir():
            load_tensors(self._reference, checkpoint / _REFERENCE)
        return checkpoint
