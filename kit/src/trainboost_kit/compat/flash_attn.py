"""flash-attn's private names."""

from typing import Any


def varlen_backward(*args: Any, **kwargs: Any) -> Any:
    from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

    return _flash_attn_varlen_backward(*args, **kwargs)
