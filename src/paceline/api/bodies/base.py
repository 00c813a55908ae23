"""What all request bodies share. An unknown field is refused, since it might change the answer."""

from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    model_validator,
)
from pydantic_core import from_json, to_json

from paceline.chat.tool_formats import Json

ANY = object()


def _well_formed(value: Json) -> Json:
    try:
        to_json(value)
    except ValueError as error:
        raise ValueError("it is nested too deeply, or is not valid Unicode") from error
    return value


def parsed(value: object, *, name: str = "it") -> object:
    """This parser stops at 200 levels, like the body's limit."""
    try:
        return from_json(value.encode(), allow_inf_nan=False) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name} is not JSON: {error}") from error


def with_kwargs(body: dict[str, Any]) -> dict[str, Any]:
    """Xinference's client packs further fields into `kwargs`, as JSON."""
    if not isinstance(more := parsed(body.get("kwargs") or {}, name="kwargs"), dict):
        raise ValueError("kwargs is no JSON object")
    return {name: it for name, it in body.items() if name != "kwargs"} | more


JsonObject = Annotated[Json, AfterValidator(_well_formed)]


class Body(BaseModel):
    # A length limit makes pydantic read each string, and so refuse half of a surrogate pair.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_max_length=1 << 30)
    # Fields that change nothing, or nothing while they have one of these values.
    harmless: ClassVar[dict[str, Any]] = {}
    most_extras: ClassVar[int] = 0  # unknown fields that it keeps

    @classmethod
    def respelled(cls, body: dict[str, Any]) -> dict[str, Any]:
        """With other clients' spellings turned into its own."""
        return body

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        kept = {}
        for name, value in cls.respelled(body).items():
            values = cls.harmless.get(name, ())
            if value is not None and values is not ANY and value not in values:
                kept[name] = value
                if len(kept) > len(cls.model_fields) + cls.most_extras:
                    break  # one of them is unknown, and one error is enough
        return kept
