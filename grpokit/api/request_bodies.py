"""The bodies of OpenAI's completions and chat completions."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from grpokit.data.prompts import Message
from grpokit.data.turns import as_functions
from grpokit.engines.output_constraints import OutputConstraint


def _unsupported(value: object) -> None:
    if value:
        raise ValueError("this server does not support it. Leave it out")


def _single_prompt(prompt: object) -> object:
    """Unwrap a list that holds one prompt. A list that holds one token is a prompt already."""
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        return prompt[0]
    return prompt


def _functions(tools: list[Message]) -> list[Message]:
    found = as_functions(tools, "a tool")
    for tool in found:
        function = tool["function"]
        if not (isinstance(function["name"], str) and isinstance(function.get("parameters") or {}, dict)):
            raise ValueError("a tool's name is a text, and its parameters are a JSON schema. Mend it")
    return found


Unsupported = Annotated[None, BeforeValidator(_unsupported)]


# These fields are for a provider's own records, billing and caches. None of them could change a reply.
_BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "cache_control"}
_BOOKKEEPING |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


class Body(BaseModel):
    """The body of a request, or a part of one. A field that it does not declare is refused, unless it is empty."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _refuse_other_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _BOOKKEEPING and value not in (None, [], {}):
                raise ValueError(f"this server does not support {name[:80]}. Leave it out")
        return self


class _Call(Body):
    """The fields that completions and chat completions share."""

    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None
    logit_bias: Unsupported = None
    presence_penalty: Unsupported = None
    frequency_penalty: Unsupported = None

    @property
    def count(self) -> int:
        return 1 if self.n is None else self.n


class CompletionCall(_Call):
    """The body of a call to OpenAI's completions API."""

    prompt: Annotated[str | list[StrictInt], BeforeValidator(_single_prompt)]  # one text, or its tokens
    max_tokens: int | None = Field(16, ge=1)
    logprobs: Literal[0] | None = None  # the number of other tokens to report beside the sampled one
    echo: Unsupported = None
    suffix: Unsupported = None


class _Name(BaseModel):
    """The name of a function."""

    name: str


class _ChosenTool(BaseModel):
    """A `tool_choice` that names the one tool to call."""

    function: _Name


class _Schema(BaseModel):
    """The JSON schema that a reply must follow."""

    body: Message = Field(alias="schema")
    strict: bool | None = None


class _ResponseFormat(BaseModel):
    """The format of a reply: text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class ChatCall(_Call):
    """The body of a call to OpenAI's chat completions API."""

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: Annotated[list[Message], AfterValidator(_functions)] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ChosenTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: Unsupported = None
    chat_template_kwargs: dict[str, bool | int | float | str | None] | None = None

    @property
    def offered_tools(self) -> list[Message]:
        """The tools as the model is shown them. `strict` is meant for the server."""
        tools = [] if self.tool_choice == "none" else self.tools or []
        offered = []
        for tool in tools:
            function = {key: value for key, value in tool["function"].items() if key != "strict"}
            offered.append(tool | {"function": function})
        return offered

    @property
    def json_schema(self) -> Message | None:
        response_format = self.response_format
        if not response_format or response_format.type == "text":
            return None
        if response_format.type == "json_schema" and not response_format.json_schema:
            raise ValueError("response_format lacks its json_schema. Give it one")
        return response_format.json_schema.body if response_format.json_schema else {"type": "object"}

    def form(self, calls_in_json: bool) -> OutputConstraint | None:
        """Return the constraint on the reply, if there is one.

        A tool's `strict` alone constrains only a model that writes its calls in JSON, so that no model is forced out
        of its own format.
        """
        tools = [tool["function"] for tool in self.tools or () if self.tool_choice != "none"]
        has_one_call = self.parallel_tool_calls is False
        if isinstance(self.tool_choice, _ChosenTool):
            tools = [tool for tool in tools if tool["name"] == self.tool_choice.function.name]
            has_one_call = True
        if self.tool_choice not in (None, "auto", "none"):
            if not tools:
                raise ValueError("tool_choice asks for a tool that is not in tools. Add it")
            return OutputConstraint(None, tools, has_one_call)
        schema = self.json_schema
        if schema is not None:
            given = self.response_format and self.response_format.json_schema
            return OutputConstraint(schema, tools, has_one_call, is_strict=bool(given and given.strict))
        is_strict = calls_in_json and any(tool.get("strict") for tool in tools)
        return OutputConstraint(None, tools, has_one_call, allows_text=True) if is_strict else None


Call = CompletionCall | ChatCall
