"""A model that can answer: its text side, its limits and its defaults."""

import copy
import secrets
import time
from array import array
from collections.abc import Sequence
from typing import Any, Self

from paceline.api.bodies.chat import ChatMessage, TemplateOptions
from paceline.api.bodies.generation import Generation
from paceline.api.hosting.text_side import TextSide, sampling_fields
from paceline.chat.grammar_check import GrammarChecker
from paceline.chat.images import ImageFile, Picture
from paceline.cluster.deployment import Deployment
from paceline.cluster.record import TokenChain
from paceline.errors import RequestError
from paceline.kv.keys import chain_root
from paceline.models.peft import Adapter
from paceline.protocol import Sampling

MAX_TEXT_LENGTH = 4 << 20  # characters in one text to tokenize


class Served:
    """What a name in the API stands for."""

    def __init__(self, deployment: Deployment, task: str) -> None:
        self.name, self.deployment, self.created = deployment.name, deployment, int(time.time())
        self.task, self.context = task, deployment.facts.max_model_len
        self.adapter: Adapter | None = None
        self.abilities = [task]  # in Xinference's words


class ServedModel(Served):
    def __init__(self, text: TextSide, deployment: Deployment) -> None:
        super().__init__(deployment, text.pooling.task if text.pooling else "generate")
        self.tokenizer, self.template, self._text = text.tokenizer, text.template, text
        self.grammars, self.images = GrammarChecker(text.lexicon), text.images
        self.pooling, self.plain_texts = text.pooling, text.plain_texts
        if self.task == "generate":
            self.abilities += ["chat"] * text.template.exists + ["vision"] * bool(text.images)
        self.vocabulary = deployment.facts.vocabulary
        self.end_tokens = [token for token in text.lexicon.end_tokens if token < self.vocabulary]

    def render(self, messages: list[ChatMessage], options: TemplateOptions) -> str:
        continuing, opening = options.continue_final_message, options.add_generation_prompt
        return self.template.render(
            [message.for_template() for message in messages],
            [tool.for_template() for tool in options.shown_tools],
            options.variables,
            not continuing if opening is None else opening,
            continuing,
        )

    def chat_chain(
        self, prompt: str, files: Sequence[ImageFile], root: bytes, add_special_tokens: bool
    ) -> TokenChain:
        """`prompt` is a rendered chat."""
        if not self.images or not files:
            return TokenChain(root, self.prompt_tokens(prompt, add_special_tokens, "messages"))
        pictures: list[Picture] = []
        for picture in self.images.examine(files, root):
            pictures.append(picture)
            if (fewest := sum(it.outline.tokens for it in pictures)) > self.context:
                raise self.too_long(f"the images have at least {fewest} tokens", "messages")
        text = self.images.spell(prompt, pictures)
        tokens = self.prompt_tokens(text, add_special_tokens, "messages")
        return TokenChain(root, tokens, self.images.locate(prompt, pictures, tokens))

    def unlimited_tokens(
        self, prompt: str, files: Sequence[ImageFile], root: bytes, add_special_tokens: bool
    ) -> array[int]:
        """Those of `chat_chain`, even if the context has no room for them."""
        if self.images and files:
            prompt = self.images.spell(prompt, list(self.images.examine(files, root)))
        return self.encode(prompt, add_special_tokens, "messages")

    def encode(self, text: str, add_special_tokens: bool, param: str) -> array[int]:
        self.check_text(text, param)
        return self.tokenizer.encode(text, add_special_tokens)

    def check_text(self, text: str, param: str) -> None:
        if len(text) > MAX_TEXT_LENGTH:
            message = f"the text has {len(text)} characters; the limit is {MAX_TEXT_LENGTH}"
            raise RequestError(message, param=param)
        try:
            text.encode()
        except UnicodeError as error:
            raise RequestError(
                f"the text is not valid Unicode: {error.args[-1]}", param=param
            ) from error

    def prompt_tokens(
        self, prompt: str | Sequence[int], add_special_tokens: bool, param: str
    ) -> array[int]:
        """This can take seconds, so it belongs on a thread."""
        if isinstance(prompt, str):
            if (fewest := len(prompt) // self.tokenizer.longest_token) > self.context:
                raise self.too_long(f"the prompt has at least {fewest} tokens", param)
            prompt = self.encode(prompt, add_special_tokens, param)
        if not prompt:
            raise RequestError("the prompt is empty", param=param)
        if len(prompt) > self.context:
            raise self.too_long(f"the prompt has {len(prompt)} tokens", param)
        self.tokenizer.check_tokens(prompt, self.vocabulary, param)
        return array("i", prompt)

    def root(self, tenant: str, salt: str | None = None) -> bytes:
        adapter = self.adapter.key if self.adapter else None
        return chain_root(self.deployment.facts.fingerprint, tenant, salt, adapter)

    def adapted(self, name: str, adapter: Adapter) -> Self:
        variant = copy.copy(self)
        variant.name, variant.adapter, variant.created = name, adapter, int(time.time())
        return variant

    def sampling(
        self, body: Generation, prompt_length: int, clamp: bool = False, **extras: Any
    ) -> Sampling:
        """With `clamp`, a cap that the context has no room for is lowered instead of refused."""
        room = max(1, self.context - prompt_length)
        caps = [cap for cap in (body.max_tokens, body.max_completion_tokens) if cap is not None]
        max_tokens = min([*caps, room] if clamp else caps, default=room)
        if prompt_length + max_tokens > self.context:
            asked = f"the prompt has {prompt_length} tokens and the answer may take {max_tokens}"
            raise self.too_long(asked, "max_tokens" if caps else None)
        if body.min_tokens > max_tokens:
            message = f"min_tokens is {body.min_tokens}, but the answer may take only {max_tokens}"
            raise RequestError(message, param="min_tokens")
        self.tokenizer.check_tokens(list(body.logit_bias), self.vocabulary, "logit_bias")
        self.tokenizer.check_tokens(body.stop_token_ids, self.vocabulary, "stop_token_ids")
        stop_tokens = frozenset(body.stop_token_ids + ([] if body.ignore_eos else self.end_tokens))
        return Sampling(
            max_tokens=max_tokens,
            seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
            is_seeded=body.seed is not None,
            logit_bias=body.logit_bias,
            min_tokens=body.min_tokens,
            stop_tokens=stop_tokens,
            **self._text.defaults | sampling_fields(body) | extras,
        )

    def too_long(self, size: str, param: str | None) -> RequestError:
        message = f"this model's maximum context length is {self.context} tokens, but {size}"
        return RequestError(message, code="context_length_exceeded", param=param)
