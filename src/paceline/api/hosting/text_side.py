"""What the gateway reads from a model's folder: its tokenizer, template and defaults."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paceline.api.bodies.generation import Generation
from paceline.chat.images import ImageSide
from paceline.chat.plain_texts import PlainTexts
from paceline.chat.template import ChatTemplate
from paceline.chat.tokenizer import Tokenizer
from paceline.errors import StartupError
from paceline.models.folder import needs_own_code, read_config, read_generation_config
from paceline.models.pooling import read_pooling
from paceline.models.vision.families import VISION_FAMILIES
from paceline.protocol import Lexicon
from paceline.settings import EngineOptions

_DEFAULTED = {"temperature", "top_p", "top_k", "min_p"} | {
    f"{kind}_penalty" for kind in ("presence", "frequency", "repetition")
}
_PLAIN = EngineOptions()


class TextSide:
    def __init__(
        self, folder: Path, chat_template: str | None, options: EngineOptions = _PLAIN
    ) -> None:
        config, self.pooling = read_config(folder), read_pooling(folder)
        runs_code = options.trust_remote_code
        self.tokenizer = Tokenizer(
            folder, runs_code if options.engine == "vllm" else needs_own_code(folder, runs_code)
        )
        self.plain_texts = PlainTexts(self.tokenizer, self.pooling) if self.pooling else None
        sees = config["model_type"] in VISION_FAMILIES
        if options.image_settings and not sees:
            raise StartupError("--mm-processor-kwargs is for vision models")
        self.images = ImageSide(folder, self.tokenizer, options.image_settings) if sees else None
        marker = self.images.family.marker if self.images else None
        self.template = ChatTemplate(self.tokenizer, folder, chat_template, marker)
        settings = read_generation_config(folder)
        if settings.get("do_sample") is False:
            settings["temperature"] = 0
        ends = settings["eos_token_id"]
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.library.eos_token_id]
        try:
            defaults = Generation.model_validate(
                {name: settings.get(name) for name in _DEFAULTED}
                | {"stop_token_ids": [token for token in ends if token is not None]}
            )
        except ValidationError as error:
            problem = error.errors()[0]
            where = f"{problem['loc'][0]} in {folder / 'generation_config.json'}"
            raise StartupError(
                f"{where.replace('stop_token_ids', 'eos_token_id')}: {problem['msg']}"
            ) from error
        self.defaults = sampling_fields(defaults)
        known = [
            it for it in dict.fromkeys(defaults.stop_token_ids) if 0 <= it < self.tokenizer.size
        ]
        self.lexicon = Lexicon(self.tokenizer.to_json(), known)


def sampling_fields(body: Generation) -> dict[str, Any]:
    return body.model_dump(include=_DEFAULTED, exclude_none=True)
