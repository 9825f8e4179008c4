"""Call once the user's code that a run reaches only after its weights load: an environment, an agent, `eval_metric`."""

from grpokit.checks.agent_check import rehearse_agent
from grpokit.checks.audit import LINES
from grpokit.checks.finding import Finding
from grpokit.config.shared_config import SharedConfig
from grpokit.console import is_main_rank
from grpokit.data.problems import Problem
from grpokit.data.toolbox import load_toolbox
from grpokit.errors import UserCodeError
from grpokit.rollout.environment_worker import close_environments, scripted_episode
from grpokit.scoring.loading import environment_reward, index_among, load_metric
from grpokit.scoring.rewards import Reward, score
from grpokit.tokens.chat_template import PromptCodec


def rehearse(
    config: SharedConfig, rewards: list[Reward], train: list[Problem], held_out: list[Problem], codec: PromptCodec
) -> list[Finding]:
    if not is_main_rank():  # the code may be paid for
        return []
    row, own, metric = (held_out or train)[0], environment_reward(config), load_metric(config)
    is_audited, findings = index_among(rewards, metric) is not None, []
    if config.agent:  # its own reward comes only from running it
        is_audited |= index_among(own, metric) is not None
        findings, own = rehearse_agent(config, codec, row), []
    try:
        if toolbox := load_toolbox(config):
            environment, paid = scripted_episode(toolbox, config.episode_keys, row, LINES)
            row = row | {"environments": environment, "environment_reward": paid}
        row = {name: None for each in held_out for name in each} | row  # as in a batch of several sources
        tried = [*own, metric] if metric and held_out and not is_audited else own
        values = score(tried, [row], [LINES], [codec.tokenizer(LINES, add_special_tokens=False)["input_ids"]])
    except UserCodeError as error:
        return [Finding("reward_fault", f"With a stock reply: {error}", is_error=True)]
    finally:
        close_environments()
    if own and values[own[0].__name__] == [None]:
        fault = f"{own[0].__name__}.get_reward returns None for a stock reply, so such an episode gets no score from it"
        return [Finding("unscored", f"{fault}. Return 0 for a bad episode.")]
    return findings
