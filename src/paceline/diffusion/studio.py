"""Paints a batch. Every rank does the same, and rank 0 alone decodes the pictures."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from tqdm import tqdm

from paceline.diffusion.lockstep import AbandonedError, Lockstep
from paceline.diffusion.modes import arguments, default_pixels, find_modes
from paceline.diffusion.prompts import Prompts
from paceline.diffusion.step_cache import StepCache
from paceline.diffusion.widening import fast_products
from paceline.errors import one_line
from paceline.models.vision.pixels import to_image, to_pixels
from paceline.protocol import Output, Painting, Submit

_BATCH_PIXELS = 2 << 20  # past which a batch only makes each of its pictures wait
_MAX_BATCH = 8


class Studio:
    def __init__(
        self, pipeline: Any, lockstep: Lockstep, dtype: torch.dtype, step_cache: float
    ) -> None:
        self.modes, self._lockstep = find_modes(pipeline), lockstep
        self._products = fast_products(dtype, pipeline.device)
        self._step_cache = StepCache(pipeline, step_cache) if step_cache else None
        self.prompts = Prompts(lockstep, pipeline.device)
        self.on_step: Callable[[int, int], None] = lambda done, total: None  # it may raise
        self._has_two_passes = False
        self._shares_noise = False  # its scheduler draws from no generator of a picture's own
        self._place = pipeline.device
        self._noise: bytes | None = None
        self.threads = torch.get_num_threads()  # any thread may change it
        for each in {id(it): it for it in self.modes.values()}.values():
            self.prompts.serve(each)
            inner = [it for it in vars(each).values() if isinstance(it, DiffusionPipeline)]
            for it in (each, *inner):
                # Not all pipelines take a callback, but all count their steps with this.
                it.progress_bar = self._count_steps

    def batch_limit(self, painting: Painting) -> int:
        pipeline, settings = self.modes[painting.mode], painting.settings
        # A step cache decides for a whole batch, and some editors read a list as one's references.
        if (
            self._step_cache
            or self._shares_noise
            or (painting.sources and "strength" not in arguments(pipeline))
        ):
            return 1
        pixels = settings.get("width", 0) * settings.get("height", 0) or default_pixels(pipeline)
        return max(1, min(_MAX_BATCH, int(_BATCH_PIXELS // pixels)))

    def paint(self, batch: Sequence[Submit]) -> list[Output]:
        """If it raises on one rank, it does on all, and they are still in step."""
        try:
            with torch.no_grad(), self._products:
                result = self._call(batch)
            outputs = [] if self._lockstep.rank else _outputs(batch, result)
        except AbandonedError, ConnectionError:
            raise
        except Exception as error:
            self._lockstep.object(f"{type(error).__name__}: {one_line(error)}")
            raise
        self._lockstep.meet()
        return outputs

    def _call(self, batch: Sequence[Submit]) -> Any:
        self._take_threads()
        paintings = list(map(painting_of, batch))
        first, self.prompts.tenants = paintings[0], [it.tenant for it in batch]
        pipeline = self.modes[first.mode]
        by_row: dict[str, list[Any]] = {
            name: [it.texts[name] for it in paintings] for name in first.texts
        }
        self.prompts.texts = list(by_row.values())
        for name in first.sources:
            by_row[name] = [to_image(it.sources[name]) for it in paintings]
        # On the CPU, so that a seed gives the same noise on any device.
        by_row["generator"] = [torch.Generator().manual_seed(it.sampling.seed) for it in batch]
        if len(batch) == 1:
            by_row = {name: it[0] for name, it in by_row.items()}
        own = arguments(pipeline).get("true_cfg_scale")
        scale = first.settings.get("true_cfg_scale", own.default if own else 1)
        self._has_two_passes = scale > 1 and "negative_prompt" in first.texts
        torch.manual_seed(batch[0].sampling.seed)  # for schedulers that are handed no generator
        self._noise = _noise_state(self._place) if len(batch) > 1 else None
        output_type = "latent" if self._lockstep.rank else "np"
        return pipeline(**by_row, **first.settings, output_type=output_type)

    def _take_threads(self) -> None:
        if self.threads != torch.get_num_threads():
            torch.set_num_threads(self.threads)

    def _count_steps(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> Any:
        def on_step(done: int) -> None:
            if self._noise and self._noise != _noise_state(self._place):
                self._shares_noise = True
                raise RuntimeError("one picture's noise would depend on another's seed")
            self.on_step(done, steps.total)
            self._lockstep.meet()
            self._take_threads()

        steps = _Steps(iterable, total, on_step)
        if self._step_cache:
            self._step_cache.begin(steps.total, self._has_two_passes)
        on_step(0)
        return steps


class _Steps(tqdm):
    def __init__(
        self, iterable: Iterable[Any] | None, total: int | None, on_step: Callable[[int], None]
    ) -> None:
        super().__init__(iterable, total=total, disable=True)
        self._on_step = on_step

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            yield item
            self.update()

    def update(self, n: float | None = 1) -> None:
        self.n += 1
        self._on_step(self.n)


def painting_of(request: Submit) -> Painting:
    assert request.sampling.painting
    return request.sampling.painting


def _noise_state(place: torch.device) -> bytes:
    library = torch if place.type == "cpu" else torch.get_device_module(place)
    return library.get_rng_state().numpy().tobytes()


def _outputs(batch: Sequence[Submit], result: Any) -> list[Output]:
    outputs = []
    flags = getattr(result, "nsfw_content_detected", None) or [False] * len(batch)
    for request, levels, is_flagged in zip(batch, result.images, flags, strict=True):
        outputs.append(output := Output(request.id, []))
        if is_flagged:
            output.error, output.error_status = (
                "the model's safety checker refused the picture",
                400,
            )
        elif not np.isfinite(levels).all():
            output.error = "the picture's values are not finite; another --dtype may mend that"
        else:
            image = Image.fromarray((levels * 255).round().astype(np.uint8))
            output.picture, output.finish = to_pixels(image), "stop"
    return outputs
