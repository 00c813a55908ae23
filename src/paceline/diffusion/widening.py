"""Makes 16-bit pipelines usable on processors with no instructions for them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_PRODUCTS = {
    functional.linear,
    functional.conv2d,
    functional.conv3d,
    functional.scaled_dot_product_attention,
    torch.matmul,
    torch.Tensor.matmul,
}


class _Widening(TorchFunctionMode):
    """PyTorch's own fallbacks also sum in fp32, but its convolution is over 100 times slower."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in _PRODUCTS or not args or args[0].dtype != self._dtype:
            return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, self._widened, (args, kwargs or {}))
        return function(*args, **kwargs).to(self._dtype)

    def _widened(self, x: torch.Tensor) -> torch.Tensor:
        return x.float() if x.dtype == self._dtype else x


def fast_products(
    dtype: torch.dtype, place: torch.device
) -> contextlib.AbstractContextManager[Any]:
    is_native = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }.get(dtype)
    if place.type != "cpu" or not is_native or is_native():
        return contextlib.nullcontext()
    return _Widening(dtype)
