"""Frozen, typed settings with the text form `name:key=value,...`."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from itertools import product
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pixelaudit.core.errors import InputError


def _fraction(value: Any) -> Any:
    if not isinstance(value, str) or "/" not in value:
        return value.item() if hasattr(value, "item") else value
    try:
        top, bottom = map(float, value.split("/"))
        return top / bottom
    except (ValueError, ZeroDivisionError):
        raise ValueError("write a number such as 0.03, or a fraction such as 8/255") from None


Distance = Annotated[float, BeforeValidator(_fraction), Field(gt=0)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    name: ClassVar[str]

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise InputError(self._explain(error)) from None

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return f"{cls.name}: {message}"
        option = problem["loc"][0]
        if problem["type"] == "extra_forbidden":
            return f"{cls.name} has no option {option!r}; it has {', '.join(cls.option_names())}"
        return f"{cls.name}: {option}={problem['input']}: {message}"

    @classmethod
    def option_names(cls) -> list[str]:
        return sorted(cls.model_fields, key=lambda name: name not in ("pixels", "norm", "eps"))

    def __str__(self) -> str:
        """The text form, which `parse` reads back."""
        options = self.model_dump(exclude_defaults=True) | self._spelt_out()
        pairs = (f"{name}={options[name]}" for name in self.option_names() if name in options)
        return f"{self.name}:{','.join(pairs)}".rstrip(":")

    def _spelt_out(self) -> dict[str, Any]:
        """The options that the text form shows even at their defaults."""
        return {}


Kind = TypeVar("Kind", bound=Settings)


def read_settings(
    text: object, kinds: Mapping[str, type[Kind]], noun: str, listable: Collection[str] = ()
) -> list[Kind]:
    """One for each value of a `listable` option: `pgd:eps=2/255,4/255,steps=10` gives two."""
    name, _, settings = (part.strip() for part in str(text).partition(":"))
    if name not in kinds:
        close = get_close_matches(name.lower(), kinds, n=1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        raise InputError(f"unknown {noun} {name!r}: {hint}the {noun}s are {', '.join(kinds)}")
    options: dict[str, list[str]] = {}
    last = ""
    for setting in filter(str.strip, settings.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals and last in listable:
            options[last].append(key)
        elif value and key not in options:
            options[last := key] = [value]
        else:
            raise InputError(
                f"cannot read {text!r}: give each option once, as in {name}:KEY=VALUE,KEY=VALUE"
            )
    choices = product(*options.values())
    return [kinds[name](**dict(zip(options, values, strict=True))) for values in choices]
