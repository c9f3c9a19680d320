"""Context managers for regions that mixed precision would overflow. Cast their inputs with `.float()`."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def disable_autocast(tensor: Tensor) -> AbstractContextManager:
    """Return a context without autocast on the device of `tensor`."""
    return torch.autocast(tensor.device.type, enabled=False)


def disable_fp16_autocast(tensor: Tensor) -> AbstractContextManager:
    """Like `disable_autocast`, but only for float16, which overflows at 65,504. bfloat16 has the range of float32."""
    is_fp16 = torch.get_autocast_dtype(tensor.device.type) == torch.float16
    return disable_autocast(tensor) if is_fp16 else nullcontext()
