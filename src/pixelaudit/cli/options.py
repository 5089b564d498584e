"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pixelaudit.core.errors import InputError

if TYPE_CHECKING:
    from pixelaudit.models import Model


def _model_option(metavar: str | None, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, rich_help_panel="Model", show_default=False)


def _speed_option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="Speed")


ModelSource = Annotated[str, Argument(metavar="MODEL", help="file.py:factory or timm:NAME.")]
Size = Annotated[
    str | None, _model_option("HxW", "Input size, such as 32x32. Default: the data's.")
]
Mean = Annotated[str | None, _model_option("R,G,B", "Subtracted from the pixels.")]
Std = Annotated[str | None, _model_option("R,G,B", "Divides the pixels.")]
Scale = Annotated[float | None, _model_option("N", "255 if pixels, mean and std are on 0..255.")]
Bgr = Annotated[bool, _model_option(None, "The model, mean and std are in BGR order.", "--bgr")]
Channels = Annotated[int | None, _model_option("N", "1 for a grey model.")]
Weights = Annotated[Path | None, _model_option("FILE", "A safetensors file or a state_dict.")]
ClassNames = Annotated[
    str | None,
    _model_option("NAMES", "Class names in order: a,b,c or a file with one on each line."),
]
Output = Annotated[
    str | None,
    _model_option("KIND", "logits, log-probabilities or probabilities. Default: detected."),
]
Device = Annotated[str, _speed_option("auto|cpu|cuda", "Where the model runs.")]
EvaluatorName = Annotated[str, _speed_option("auto|cone|dense", "dense calls the model as it is.")]
PrecisionName = Annotated[
    str, _speed_option("auto|float32", "auto searches in bfloat16 where that is safe and faster.")
]
BatchSize = Annotated[int | None, _speed_option("N", "Candidates in each call of the model.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="A new or empty folder. Default: a new one in runs/.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]


def model_from(
    source: str, mean: str | None, std: str | None, classes: str | None, **rest: Any
) -> "Model":
    from pixelaudit.models import load_model

    numbers = {"mean": _numbers("--mean", mean), "std": _numbers("--std", std)}
    return load_model(source, classes=_class_names(classes), **numbers, **rest)


def _numbers(option: str, text: str | None) -> Any:
    if text is None:
        return None
    try:
        return [float(part) for part in text.strip("()[] ").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{option} takes numbers such as 0.5,0.5,0.5, not {text!r}") from None


def _class_names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    if "," in text:
        lines = text.split(",")
    else:
        try:
            lines = Path(text).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"cannot read class names from {text} as UTF-8 text: {error}"
            ) from error
    return [line.strip() for line in lines if line.strip()]
