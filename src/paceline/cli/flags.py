"""Gives a command an option for each field of a request body."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAliasType, get_args, get_origin

import typer
from pydantic import BaseModel, ValidationError

from paceline.api.hosting.spec import Flag, ModelSpec
from paceline.cli.values import option


def with_flags[Command: Callable[..., None]](kind: type[BaseModel]) -> Callable[[Command], Command]:
    """The command gets them as its keyword arguments."""

    def add(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [it for it in signature.parameters.values() if it.kind != it.VAR_KEYWORD]
        for name, field in kind.model_fields.items():
            for flag in (it for it in field.metadata if isinstance(it, Flag)):
                names = filter(None, [_spelled(name), flag.short])
                declared = option(flag.panel, flag.meaning, *names, metavar=flag.metavar)
                parameters.append(
                    inspect.Parameter(
                        name,
                        inspect.Parameter.KEYWORD_ONLY,
                        default=None if flag.given_as else field.default,
                        annotation=Annotated[flag.given_as or _plain(field.annotation), declared],
                    )
                )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return add


def read_flags[Fields: BaseModel](kind: type[Fields], flags: dict[str, Any]) -> Fields:
    try:
        return kind.model_validate(flags)
    except ValidationError as error:
        problem = error.errors()[0]
        where = "".join(f"{_spelled(str(it))}: " for it in problem["loc"][:1])
        raise typer.BadParameter(where + problem["msg"].removeprefix("Value error, ")) from error


def read_spec(model: str, flags: dict[str, Any], more_arguments: list[str]) -> ModelSpec:
    if more_arguments and not flags["lora_modules"]:  # as in vLLM, that alone takes several values
        raise typer.BadParameter(f"unexpected argument {more_arguments[0]!r}")
    adapters = [*(flags["lora_modules"] or []), *more_arguments]
    return read_flags(ModelSpec, flags | {"model": model, "lora_modules": adapters}).anchored()


def given_flags(flags: dict[str, Any]) -> list[str]:
    fields = ModelSpec.model_fields
    return [
        _spelled(name) for name, it in flags.items() if it not in (None, [], fields[name].default)
    ]


def _spelled(name: str) -> str:
    return "MODEL" if name == "model" else f"--{name.replace('_', '-')}"


def _plain(annotation: Any) -> Any:
    """Without the None and the checks, which are the body's business."""
    if isinstance(annotation, TypeAliasType):
        return _plain(annotation.__value__)
    parts = get_args(annotation)
    return (
        _plain(parts[0])
        if type(None) in parts or get_origin(annotation) is Annotated
        else annotation
    )
