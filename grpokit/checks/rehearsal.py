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
    if not is_main_rank():  # a call of the user's code may cost money
        return []
    row = (held_out or train)[0]
    own = environment_reward(config)
    metric = load_metric(config)
    is_audited = index_among(rewards, metric) is not None
    findings: list[Finding] = []
    if config.agent:  # its own reward comes only from running it
        is_audited |= index_among(own, metric) is not None
        findings = rehearse_agent(config, codec, row)
        own = []
    try:
        if toolbox := load_toolbox(config):
            environment, paid = scripted_episode(toolbox, config.episode_keys, row, LINES)
            row = row | {"environments": environment, "environment_reward": paid}
        # A column that only other rows have is None here, as it is in a batch that mixes several sources.
        row = {name: None for problem in held_out for name in problem} | row
        tried = [*own, metric] if metric and held_out and not is_audited else own
        token_ids = codec.tokenizer(LINES, add_special_tokens=False)["input_ids"]
        values = score(tried, [row], [LINES], [token_ids])
    except UserCodeError as error:
        return [Finding("reward_fault", f"With a stock reply: {error}", is_error=True)]
    finally:
        close_environments()
    if own and values[own[0].__name__] == [None]:
        fault = f"{own[0].__name__}.get_reward returns None for a stock reply, so such an episode gets no score from it"
        return [Finding("unscored", f"{fault}. Return 0 for a bad episode.")]
    return findings
