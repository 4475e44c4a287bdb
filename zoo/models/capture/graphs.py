"""All calls to torch's CUDA graph API."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from zoo.errors import ZooError


class UncapturableError(Exception):
    """A function does something that a replay would not repeat. The message says what."""


class GraphPool:
    """Captures graphs that share a stream and their temporary memory. They may be replayed in any order.

    A captured function must write its results to tensors that were allocated before the capture. All graphs of a
    pool must be released together, because releasing one may free the stream's cuBLAS workspace.
    """

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # torch reuses the streams of each priority. This one must not be the stream of `prefetch_to_device`.
        self.stream = torch.cuda.Stream(device, priority=-1)
        self.reset_memory()

    def reset_memory(self) -> None:
        """Start a new memory pool. torch cannot reuse one after its last graph was released."""
        self.handle = torch.cuda.graph_pool_handle()

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Run on the capture stream, in order with the current one. A warm-up creates that stream's workspaces."""
        current_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            current_stream.wait_stream(self.stream)

    def validate_function(self, function: Callable[[], None]) -> None:
        """Run `function`, and raise `UncapturableError` if it depends on the host.

        This must precede a capture, whose failure can leave the CUDA generator unusable.
        """
        host_rng_state, previous_mode = torch.get_rng_state(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise UncapturableError("the step synchronizes with the host") from error
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
        if not torch.equal(host_rng_state, torch.get_rng_state()):
            raise UncapturableError("the step draws random numbers on the host")

    def capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the kernels of `function` without running them, and return a function that replays them.

        A replay draws its random numbers from the generator's current seed and offset, as `function` would.
        """
        graph = torch.cuda.CUDAGraph()
        # In the default error mode, an allocation by the prefetching thread would invalidate the capture.
        capture = torch.cuda.graph(graph, self.handle, self.stream, capture_error_mode="thread_local")
        try:
            with self.use_stream(), capture:
                function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ZooError(f"The step cannot be captured. Set `model.cuda_graph=false`. Cause: {error}") from error
        return graph.replay
