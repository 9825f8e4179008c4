"""Serve one finished run to OpenAI clients. Only its own model is loaded, and nothing is written."""

from collections.abc import Awaitable
from functools import partial

from grpokit.api.request_bodies import Call
from grpokit.api.routes import Watch
from grpokit.api.tokenised_request import Reply, TokenisedRequest
from grpokit.runs.trained_model import load_sampler
from grpokit.service.flags import ServiceOptions
from grpokit.service.jobs import Jobs
from grpokit.service.openai_api import draw_replies, read_call, submit_call
from grpokit.service.samplers import FinishedRun
from grpokit.service.store import NotFoundError


class RunHost:
    """The host of OpenAI's routes for one run, which clients call by its `name`."""

    def __init__(self, name: str, run: FinishedRun, options: ServiceOptions) -> None:
        self._name = name
        self._run = run
        self._options = options
        self._sampler = load_sampler(run.config)
        self.jobs = Jobs(options.max_queue, options.max_call_tokens)

    def models(self) -> list[str]:
        return [self._name]

    def read(self, call: Call) -> TokenisedRequest:
        if call.model != self._name:
            raise NotFoundError(f"There is no model {call.model!r:.80} here. Name {self._name}.")
        return read_call(call, self._run, self._options)

    def submit(self, request: TokenisedRequest, watch: Watch | None) -> Awaitable[list[Reply]]:
        return submit_call(self.jobs, partial(draw_replies, self._sampler, watch), request, watch)
