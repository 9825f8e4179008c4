"""Run the agent on one problem before any weights load, with a stock reply to each of its calls."""

from grpokit.checks.audit import LINES
from grpokit.checks.finding import Finding
from grpokit.config.shared_config import SharedConfig
from grpokit.config.sources_and_rewards import name_of
from grpokit.data.problems import Problem
from grpokit.engines.interface import Completion, Sampling
from grpokit.models.source import read_model_config, sequence_limit
from grpokit.rollout.agent_workers.function import load_agent
from grpokit.tokens.chat_template import PromptCodec


def rehearse_agent(config: SharedConfig, codec: PromptCodec, row: Problem) -> list[Finding]:
    agent = load_agent(config)
    eos_id = codec.tokenizer.eos_token_id
    assert agent
    from grpokit.rollout.agent.agent_batch import AgentBatch
    from grpokit.rollout.agent.episode import EpisodeSettings  # after load_agent has found the server's packages

    longest_context = sequence_limit(config, read_model_config(config)) - config.max_completion_length
    sampling = Sampling(config.max_completion_length, (eos_id,))
    settings = EpisodeSettings(agent, codec, config.episode_keys, sampling, longest_context)
    agent_batch = AgentBatch(settings, [row])
    stock = Completion([*codec.tokenizer.encode(LINES, add_special_tokens=False), eos_id])
    is_fair = True
    try:
        while requests := agent_batch.requests():
            for episode, request in requests:
                if request.params.grammar:  # the model could never give this call the stock reply
                    is_fair = False
                episode.answer(request, [stock] * request.call.count)
    finally:
        (rollout,) = agent_batch.close()

    name = name_of(agent.function)
    if rollout.fault and not rollout.length:
        message = f"{name} fails before it has any reply. {agent.describe(rollout)}"
        return [Finding("agent_fault", message, is_error=True)]
    if rollout.fault:
        return [Finding("agent_fault", f"{name} fails on a stock reply. {agent.describe(rollout)}")] if is_fair else []
    if not rollout.length:
        message = f"{name} made no call to the model. Have it use client or base_url, and no cache."
        return [Finding("agent_fault", message, is_error=True)]
    if rollout.environment_reward is None and not (config.reward_funcs or config.reward_model_name):
        cure = "Return a number, such as 0 for a bad attempt, or set reward_funcs."
        return [Finding("agent_fault", f"{name} returns None, so nothing gives a reward. {cure}", is_error=True)]
    return []
