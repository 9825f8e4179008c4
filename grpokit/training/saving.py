"""Write a trainer's checkpoint, and read one back."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from grpokit.console import is_main_rank
from grpokit.errors import RunError
from grpokit.files import explained_writing
from grpokit.models.weights import gather_trained, load_weights, write_weights
from grpokit.storage.checkpoints import Checkpoints, read_manifest
from grpokit.storage.folder import RunFolder
from grpokit.storage.migrations import CHECKPOINT_VERSION, current_loop_state
from grpokit.types import Model
from grpokit.upstream.workarounds import load_onto_numbered_cpus

if TYPE_CHECKING:
    from grpokit.training.loop import StepTrainer

REFERENCE = "reference"  # the folder in a checkpoint


def _state_file(trainer: "StepTrainer", folder: Path) -> Path:
    return folder / f"loop_state_{trainer.args.process_index}.pt"


def _moving_reference(trainer: "StepTrainer") -> Model | None:
    """Return the reference model, where `sync_ref_model` has it follow the policy."""
    is_synced = getattr(trainer.args, "sync_ref_model", False) and getattr(trainer, "ref_model", None)
    return trainer.accelerator.unwrap_model(trainer.ref_model) if is_synced else None


def read_checkpoint(trainer: "StepTrainer", folder: Path) -> None:
    """Load the weights and the loop's state. transformers itself loads the optimiser and the schedule."""
    load_onto_numbered_cpus()
    state = torch.load(_state_file(trainer, folder), trainer.args.device, weights_only=True)
    version = read_manifest(folder).get("format_version", CHECKPOINT_VERSION)
    trainer.set_loop_state(current_loop_state(state, version, trainer.args.world_size))
    load_weights(trainer.model, folder)
    if (folder / REFERENCE).is_dir():
        load_weights(_moving_reference(trainer), folder / REFERENCE)


def write_checkpoint(trainer: "StepTrainer") -> None:
    """Write all that a resume needs. Every rank calls this."""
    args, config, step = trainer.args, trainer.run_config, trainer.state.global_step
    checkpoints = Checkpoints(Path(args.output_dir))
    weights, partial = gather_trained(trainer.model), checkpoints.partial(step)
    reference = _moving_reference(trainer)
    reference_weights = gather_trained(reference) if reference else {}
    try:
        with explained_writing(checkpoints.folder):
            if is_main_rank():
                checkpoints.start(step)
                write_weights(trainer.model, weights, partial)
                if reference:
                    write_weights(reference, reference_weights, partial / REFERENCE)
                if config.full_finetuning:  # so that the checkpoint can be a model_name
                    trainer.processing_class.save_pretrained(partial)
                trainer.state.save_to_json(str(partial / "trainer_state.json"))
            trainer.accelerator.wait_for_everyone()
            trainer.save_optimiser(str(partial))
            torch.save(trainer.loop_state(), _state_file(trainer, partial))
            trainer.accelerator.wait_for_everyone()
            if is_main_rank():
                ends = [args.max_steps, args.num_train_epochs] if trainer.control.should_training_stop else None
                checkpoints.commit(step, args.world_size, ends_run_of=ends)
                RunFolder(args.output_dir).prune(config.save_total_limit)
    except RunError:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    trainer.accelerator.wait_for_everyone()
