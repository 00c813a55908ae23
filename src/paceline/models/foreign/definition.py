"""Loads a `transformers` model, and runs it on a flat batch with attention that we supply."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from paceline.errors import StartupError
from paceline.kernels.ops import Batch

_OURS = "paceline"
_UNSUPPORTED = {"s_aux": "attention sinks", "position_bias": "a bias", "head_mask": "a head mask"}


class AttentionCall(NamedTuple):
    queries: torch.Tensor  # these three are [rows, heads, size]
    keys: torch.Tensor
    values: torch.Tensor
    scale: float
    window: int | None
    cap: float | None


type Attend = Callable[[int, AttentionCall], torch.Tensor]  # of a layer, to [rows, width]


class _StageEndError(Exception):
    """Leaves the library's loop over layers, with the stage's result."""


class Definition:
    def __init__(self, folder: Path, dtype: torch.dtype, trust_remote_code: bool) -> None:
        transformers.utils.logging.disable_progress_bar()
        self.module, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
        if missing := report["missing_keys"]:
            raise StartupError(f"the checkpoint lacks the tensor {min(missing)}")
        self.config = self.module.config.get_text_config()
        self._require_plain_attention()
        count = self.config.num_hidden_layers
        lists = [it for it in self.module.modules() if isinstance(it, torch.nn.ModuleList)]
        self.layers = next((it for it in lists if len(it) == count), torch.nn.ModuleList())
        if not self.layers:
            raise StartupError("its layers are not in one list")
        self.module.requires_grad_(False)
        self._attend: Attend | None = None
        self._layer = 0

    def use_our_attention(self) -> None:
        name = f"{_OURS}_{id(self)}"
        transformers.AttentionInterface.register(name, self._attention)
        # A window is known only to the mask. With no tensor to make, the mask can be its size.
        transformers.AttentionMaskInterface.register(name, lambda **it: it.get("local_size"))
        self.module.set_attn_implementation(name)

    def run(self, batch: Batch, own: range, attend: Attend) -> torch.Tensor:
        """As the native decoder's `forward`, for the stage that has these layers."""
        self._attend = attend
        wanted = torch.tensor(batch.output_rows).long()
        try:
            with torch.no_grad(), self._only(own, batch.carried):
                logits = self.module(
                    input_ids=torch.tensor(batch.tokens).long()[None],
                    position_ids=torch.tensor(batch.positions).long()[None],
                    use_cache=False,
                    logits_to_keep=wanted,
                ).logits[0]
        except _StageEndError as end:
            return end.args[0][0].float()
        return (logits if len(logits) == len(wanted) else logits[wanted]).float()

    @contextmanager
    def _only(self, own: range, carried: torch.Tensor | None) -> Iterator[None]:
        def run_layer(index: int, hidden: torch.Tensor, *more: Any, **named: Any) -> Any:
            if index < own.start:
                return hidden
            if index == own.start and carried is not None:
                hidden = carried[None].to(hidden)
            self._layer, layer = index, self.layers[index]
            result = type(layer).forward(layer, hidden, *more, **named)
            if index + 1 == own.stop < len(self.layers):
                raise _StageEndError(result)
            return result

        for index, layer in enumerate(self.layers):
            layer.forward = partial(run_layer, index)
        try:
            yield
        finally:
            for layer in self.layers:
                del layer.forward

    def _attention(
        self,
        module: torch.nn.Module,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        attention_mask: object = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        for name, feature in _UNSUPPORTED.items():
            if options.get(name) is not None:
                raise StartupError(f"its attention has {feature}")
        if not isinstance(attention_mask, int | None) or not getattr(module, "is_causal", True):
            raise StartupError("its attention has a mask of its own")
        queries, keys, values = (it[0].transpose(0, 1) for it in (queries, keys, values))
        scale = options.get("scaling") or queries.shape[-1] ** -0.5
        call = AttentionCall(queries, keys, values, scale, attention_mask, options.get("softcap"))
        assert self._attend
        return self._attend(self._layer, call).view(1, *queries.shape[:2], -1), None

    def _require_plain_attention(self) -> None:
        kinds = set(getattr(self.config, "layer_types", None) or ())
        if others := kinds - {"full_attention", "sliding_attention"}:
            raise StartupError(f"it has layers of the type {min(others)}")
        if not self.module._can_set_attn_implementation():
            raise StartupError("it computes attention in its own way")
