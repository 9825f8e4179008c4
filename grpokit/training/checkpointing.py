"""Write a trainer's checkpoint, and read one back."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import PartialState
from transformers import TrainerState

from grpokit.console import is_main_rank
from grpokit.errors import RunError
from grpokit.files import explained_writing
from grpokit.models.weights import gather_trained, load_weights, write_weights
from grpokit.storage.checkpoints import Checkpoints, read_manifest
from grpokit.storage.folder import RunFolder
from grpokit.storage.migrations import CHECKPOINT_VERSION, current_loop_state
from grpokit.types import Model, State, Tokenizer, TrlConfig
from grpokit.upstream.workarounds import load_onto_numbered_cpus

REFERENCE = "reference"  # the reference model's folder inside a checkpoint


@dataclass(frozen=True)
class CheckpointContents:
    """The contents of a checkpoint: all that a run needs to continue from a step."""

    policy: Model
    reference: Model | None  # only where `sync_ref_model` has it follow the policy
    tokenizer: Tokenizer | None  # for a whole model, so that the checkpoint can be a model_name
    progress: TrainerState
    loop_state: State  # this rank's
    save_optimiser: Callable[[str], None]  # writes the optimiser and the schedule into a folder
    is_last: bool  # whether the stage ends with this step


def _state_file(folder: Path, args: TrlConfig) -> Path:
    return folder / f"loop_state_{args.process_index}.pt"


def read_checkpoint(folder: Path, args: TrlConfig, policy: Model, reference: Model | None) -> State:
    """Load the weights, and return the loop's state. transformers itself loads the optimiser and the schedule."""
    load_onto_numbered_cpus()
    state = torch.load(_state_file(folder, args), args.device, weights_only=True)
    version = read_manifest(folder).get("format_version", CHECKPOINT_VERSION)
    load_weights(policy, folder)
    if (folder / REFERENCE).is_dir():
        load_weights(reference, folder / REFERENCE)
    return current_loop_state(state, version, args.world_size)


def write_checkpoint(contents: CheckpointContents, args: TrlConfig, checkpoints_kept: int | None) -> None:
    """Write a checkpoint, and remove older ones. Every rank calls this."""
    step = contents.progress.global_step
    ranks = PartialState()
    checkpoints = Checkpoints(Path(args.output_dir))
    partial = checkpoints.partial(step)
    weights = gather_trained(contents.policy)
    reference_weights = gather_trained(contents.reference) if contents.reference else {}
    try:
        with explained_writing(checkpoints.folder):
            if is_main_rank():
                checkpoints.start(step)
                write_weights(contents.policy, weights, partial)
                if contents.reference:
                    write_weights(contents.reference, reference_weights, partial / REFERENCE)
                if contents.tokenizer:
                    contents.tokenizer.save_pretrained(partial)
                contents.progress.save_to_json(str(partial / "trainer_state.json"))
            ranks.wait_for_everyone()
            contents.save_optimiser(str(partial))
            torch.save(contents.loop_state, _state_file(partial, args))
            ranks.wait_for_everyone()
            if is_main_rank():
                length = [args.max_steps, args.num_train_epochs] if contents.is_last else None
                checkpoints.commit(step, args.world_size, ends_run_of=length)
                RunFolder(args.output_dir).prune(checkpoints_kept)
    except RunError:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    ranks.wait_for_everyone()
