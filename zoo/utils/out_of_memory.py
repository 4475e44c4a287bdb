"""Detection of out-of-memory errors, which torch and the OS raise under several types."""

import re

OUT_OF_MEMORY_PATTERN = re.compile("out of memory|allocate memory|not enough memory")
OUT_OF_MEMORY_MESSAGE = """Out of memory. Try these, in this order:
  a smaller `data.batch_size`, with `trainer.accumulate_grad_batches` to compensate
  `model.activation_checkpointing=true`
  a smaller `data.image_size` or `data.max_length`
  `trainer.strategy=fsdp`, on several devices"""


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation, on the host or on a device."""
    is_allocation = isinstance(error, RuntimeError | OSError) and OUT_OF_MEMORY_PATTERN.search(str(error))
    return isinstance(error, MemoryError) or bool(is_allocation)
