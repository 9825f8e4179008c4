"""Replay a decoding step as a CUDA graph, which spares the host about a thousand kernel launches."""

from collections.abc import Callable
from functools import cache

import torch

from grpokit.console import note
from grpokit.errors import first_line


@cache
def _say_once(reason: str) -> None:
    note(f"Decoding runs without a CUDA graph, and so more slowly ({reason}).")


def captured(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Capture `step` as a graph. It may use only tensors that stay in place, and a second run must change nothing."""
    if device.type != "cuda":
        return step
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    debug_mode = torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            step()  # kernels are compiled and tuned on first use
            # A step that waits for the device, as routing among experts may, must fail before a capture has begun.
            torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        _say_once(first_line(error))
        return step
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    return graph.replay
