"""Skips most of a transformer's blocks in steps where its first barely changes, by cache-dit."""

import os
from typing import Any

from paceline.errors import StartupError, explained
from paceline.host import require_extra
from paceline.models.pipeline_folder import SHARDABLE


class StepCache:
    def __init__(self, pipeline: Any, threshold: float) -> None:
        require_extra("diffusion", "cache_dit", "--step-cache needs cache-dit")
        os.environ.setdefault("CACHE_DIT_LOG_LEVEL", "error")
        import cache_dit

        self._library, self._threshold = cache_dit, threshold
        self._transformer: Any = getattr(pipeline, "transformer", None)
        # Others may run their two passes in ways that would share one cache.
        if type(self._transformer).__name__ not in SHARDABLE:
            kind = type(pipeline).__name__
            raise StartupError(
                f"--step-cache is for Flux, SD3 and Qwen-Image, and not for a {kind}"
            )
        # On the transformer and not the pipeline, since those that edit share it.
        with explained("--step-cache can't be used with this model"):
            cache_dit.enable_cache(self._target(), cache_config=self._config(1, False))

    def begin(self, steps: int, has_two_passes: bool) -> None:
        """Forget the last picture. With a pass for the negative prompt, each has its own cache."""
        config = self._config(steps, has_two_passes)
        self._library.refresh_context(self._transformer, cache_config=config)

    def _target(self) -> Any:
        transformer, library = self._transformer, self._library
        if type(transformer).__name__ != "SD3Transformer2DModel":
            return transformer
        # The library knows this family only by its pipeline's name.
        return library.BlockAdapter(
            transformer=transformer,
            blocks=transformer.transformer_blocks,
            forward_pattern=library.ForwardPattern.Pattern_1,
        )

    def _config(self, steps: int, has_two_passes: bool) -> Any:
        return self._library.DBCacheConfig(
            Fn_compute_blocks=1,
            max_warmup_steps=4,
            max_continuous_cached_steps=3,
            residual_diff_threshold=self._threshold,
            num_inference_steps=steps,
            enable_separate_cfg=has_two_passes,
        )
