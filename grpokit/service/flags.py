"""The flags of `grpokit serve`, beside the keys of its config."""

from pydantic import Field

from grpokit.config.sources_and_rewards import Name
from grpokit.config.value_types import Count, Keys, List, Positive


class ServiceOptions(Keys):
    """The address, the folders and the limits of the server."""

    host: Name = "127.0.0.1"
    """The address to listen on. Only this machine can reach the default."""
    port: int = Field(8000, ge=0, le=65535)
    """0: any free one."""
    service_dir: Name | None = None
    """Where the clients' runs and checkpoints go. Unset: service/ in output_dir."""
    finished_runs: List[Name] = []
    """Run folders, or folders of them, to offer to OpenAI clients. output_dir is always offered."""
    losses: List[Name] = []
    """Python files that add losses, with grpokit.register_loss."""
    max_body_mb: Positive = 64
    """The size of one request."""
    max_call_tokens: Count = 1 << 20
    """The tokens of one call. max_seq_length limits each sequence."""
    max_rank: Count = 128
    """The rank of a run's adapter."""
    max_runs: Count = 8
    """Runs in memory at once."""
    max_samplers: Count = 64
    """Samplers with weights of their own. Beyond it, the one that was used least recently is freed."""
    max_queue: Count = 512
    """Calls that wait. A further one is told to come back later."""
    idle_seconds: Positive = 3600
    """A run or a sampler with no call for this long is freed. The run is saved first."""
