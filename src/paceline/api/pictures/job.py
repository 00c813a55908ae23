"""One request's pictures, from submission to their files, and how OpenAI's API spells them."""

import base64
import io
import secrets
import time
from array import array
from collections.abc import Iterable

from PIL import Image

from paceline.api.bodies.pictures import PictureRequest
from paceline.api.errors import openai_error
from paceline.api.hosting.served_pipeline import ServedPipeline
from paceline.api.job import BaseJob
from paceline.chat.tool_formats import Json
from paceline.cluster.record import Record, TokenChain
from paceline.errors import RequestError
from paceline.models.vision.pixels import to_image
from paceline.protocol import Output, Painting, Sampling


class PictureJob(BaseJob[Output]):
    def __init__(
        self, model: ServedPipeline, painting: Painting, body: PictureRequest, tenant: str
    ) -> None:
        seed = secrets.randbits(32) if body.seed is None else body.seed
        samplings = [Sampling(0, seed + index, painting=painting) for index in range(body.n)]
        no_tokens = TokenChain(b"", array("i"))
        super().__init__(model, [Record(no_tokens, it, 0, tenant, self) for it in samplings])
        self._outputs: list[tuple[int, Output]] = []
        self._steps = dict.fromkeys(self.records, (-1, 0))

    def on_output(self, record: Record, output: Output) -> None:
        if output.steps:
            (done, total), (most_done, last_total) = output.steps, self._steps[record]
            if done <= most_done and total == last_total:
                return  # it has started again, and progress should not go backwards
            self._steps[record] = output.steps
        self._unfinished -= output.picture is not None
        self._outputs.append((self._indexes[record], output))
        self.news.set()

    def is_slow_to_spell(self, parts: list[tuple[int, Output]]) -> bool:
        return any(output.picture for _, output in parts)

    def _take_new(self) -> list[tuple[int, Output]]:
        outputs, self._outputs = self._outputs, []
        return outputs


class PictureFormat:
    names_events = True

    def __init__(
        self, job: PictureJob, body: PictureRequest, event: str, warnings: list[str]
    ) -> None:
        self._job, self._body, self._event = job, body, event
        self._common: Json = {"output_format": body.output_format, "background": "opaque"}
        self._common |= {"warnings": warnings} if warnings else {}

    def whole(self, choices: list[tuple[int, Output]]) -> object:
        data = [self._picture(index, output) for index, output in choices if output.picture]
        first = {name: data[0][name] for name in ("seed", "size")}
        return {"created": int(time.time()), "data": data} | first | self._common

    def opening(self) -> Iterable[Json]:
        return ()

    def chunks(self, index: int, output: Output) -> Iterable[Json]:
        if output.steps:
            step, steps = output.steps
            yield {"type": f"{self._event}.progress", "index": index, "step": step, "steps": steps}
        else:
            head = {
                "type": f"{self._event}.completed",
                "index": index,
                "created_at": int(time.time()),
            }
            yield head | self._common | self._picture(index, output)

    def closing(self) -> Iterable[Json]:
        return ()

    def failure(self, error: RequestError) -> Json:
        return {"type": "error"} | openai_error(error)

    def _picture(self, index: int, output: Output) -> Json:
        assert output.picture
        body, pixels, file = self._body, output.picture, io.BytesIO()
        image = to_image(pixels)
        if body.size:  # some pipelines keep to the sizes that they were trained on
            image = image.resize(body.size, Image.Resampling.LANCZOS)
        # PNG's usual level takes several times as long, for a slightly smaller file.
        image.save(file, body.output_format, quality=body.output_compression, compress_level=1)
        text = base64.b64encode(file.getbuffer()).decode()
        if body.response_format == "url":
            text = f"data:image/{body.output_format};base64,{text}"
        seed = self._job.records[index].sampling.seed
        return {body.response_format: text, "seed": seed, "size": f"{image.width}x{image.height}"}
