"""One training step, from choosing problems to the gradient. TRL's loop then steps the optimiser."""

import zlib

from torch import Tensor
from transformers import set_seed

from grpokit.signals import stop_together
from grpokit.training.feeds import Feed, StepInfo
from grpokit.training.micro_batch_runner import MicroBatchRunner
from grpokit.training.update import Objective, update
from grpokit.types import Model, State


def take_step(
    state: State, step: StepInfo, feed: Feed, runner: MicroBatchRunner, model: Model, objective: Objective
) -> tuple[Tensor, State]:
    """Leave the step's gradient on the model. Return its loss, and the state that the next step starts from.

    The state is the feed's position in its data, with any rollouts that later steps will use. A checkpoint saves it.
    """
    # Each step has a seed of its own, so no random state needs saving, and no two ranks sample alike.
    set_seed(zlib.crc32(f"{runner.args.seed} {step.number} {runner.args.process_index}".encode()))
    stop_together()

    # Choose the rows. A recipe that samples also collects their rollouts, scores them, and gives them advantages.
    minibatches, next_state = feed.minibatches(step, state)

    # Split the minibatches into micro-batches, and run each forward and backward.
    loss = update(runner, model, objective, minibatches)

    feed.end_step()
    return loss, next_state
