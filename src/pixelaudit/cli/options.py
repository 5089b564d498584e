"""Options that several commands share."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import update_wrapper
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pixelaudit as pa
from pixelaudit.core.errors import InputError


def _model_option(metavar: str | None, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, rich_help_panel="Model", show_default=False)


def _speed_option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="Speed")


def _server_option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="A served model")


ModelSource = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="file.py:factory, timm:NAME, torchvision:NAME, hf:NAME, zoo:NAME, an .onnx, .keras, "
        ".h5, .tflite, .pt2 or TorchScript file, or a URL.",
    ),
]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
EvaluatorName = Annotated[str, _speed_option("auto|cone|dense", "dense calls the model as it is.")]
PrecisionName = Annotated[
    str, _speed_option("auto|float32", "auto searches in bfloat16 where that is safe and faster.")
]
BatchSize = Annotated[int | None, _speed_option("N", "Candidates in each call of the model.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="A new or empty folder. Default: a new one in runs/.")
]
Labels = Annotated[
    str | None,
    Option(metavar="FILE", help="A table, TABLE:COLUMN, a column's name, an .npy or an idx file."),
]
FirstLabel = Annotated[
    int | None, Option(metavar="N", help="The label of the model's first class. Default: 0.")
]
Bits = Annotated[int | None, Option(metavar="N", help="The depth of data with more than 8 bits.")]
Window = Annotated[
    str | None, Option(metavar="LOW,HIGH", help="The values that become black and white.")
]
AllowChance = Annotated[
    bool,
    Option("--allow-chance", help="Go on even if the model gives one answer, or is near chance."),
]
RunOut = Annotated[
    Path | None,
    Option(metavar="DIR", help="A new folder, or a run to go on with. Default: one in runs/."),
]
Region = Annotated[
    str | None,
    Option(metavar="TOP,LEFT,HEIGHT,WIDTH", help="All of the input that an attack may change."),
]
Only = Annotated[
    str | None, Option(metavar="CLASS,...", help="Take only the images of these classes.")
]
Seed = Annotated[int, Option(metavar="N", help="Fixes every random choice.")]
Device = Annotated[str, _speed_option("auto|cpu|cuda", "Where the model runs.")]
FailUnder = Annotated[
    list[str] | None,
    Option(
        metavar="[BUDGET:]SHARE",
        help="Exit with status 1 if robust accuracy is lower: 40%, pixels=1:40%, l2=0.5:40%, "
        "linf=2/255,class=cat:40%, file=jpeg:40%, target=cat:40%, certified:40% or clean:95%. "
        "May be repeated.",
    ),
]
Ray = Annotated[str | None, _speed_option("local|ADDRESS", "Share the work among Ray's workers.")]
Workers = Annotated[
    int | None, _speed_option("N", "With --ray. Default: one for each GPU, or else for each CPU.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]


@dataclass(frozen=True)
class ModelOptions:
    size: Annotated[
        str | None, _model_option("HxW", "Input size, such as 32x32. Default: the data's.")
    ] = None
    resize: Annotated[
        str | None,
        _model_option("N|HxW", "The shorter side, or both, before a centre crop to --size."),
    ] = None
    interpolation: Annotated[
        str | None,
        _model_option("NAME", "bilinear, bicubic, nearest, lanczos, box or hamming."),
    ] = None
    mean: Annotated[str | None, _model_option("R,G,B", "Subtracted from the pixels.")] = None
    std: Annotated[str | None, _model_option("R,G,B", "Divides the pixels.")] = None
    scale: Annotated[
        float | None, _model_option("N", "255 if pixels, mean and std are on 0..255.")
    ] = None
    bgr: Annotated[
        bool, _model_option(None, "The model, mean and std are in BGR order.", "--bgr")
    ] = False
    preset: Annotated[
        str | None, _model_option("caffe|tf|torch", "Keras's preprocessing, for the four above.")
    ] = None
    layout: Annotated[
        str | None, _model_option("nchw|nhwc", "Where its channels are, if it does not say.")
    ] = None
    channels: Annotated[int | None, _model_option("N", "1 for a grey model.")] = None
    weights: Annotated[
        Path | None, _model_option("FILE", "Safetensors or a checkpoint; also FILE:PART.")
    ] = None
    classes: Annotated[
        str | None,
        _model_option(
            "NAMES", "Class names in order: a,b,c or a text or JSON file. Or their number."
        ),
    ] = None
    output: Annotated[
        str | None,
        _model_option(
            "KIND", "logits, log-probabilities, probabilities, sigmoids, labels or multi-label."
        ),
    ] = None
    output_name: Annotated[
        str | None,
        _model_option("NAME", "Which of several outputs has the scores: a name or place."),
    ] = None
    threshold: Annotated[
        str | None,
        _model_option(
            "P[,P...]", "The probability above which it answers class 1, or finds a label."
        ),
    ] = None
    top_k: Annotated[
        int, _model_option("K", "An answer is right if the label is among the K highest scores.")
    ] = 1
    defence: Annotated[
        list[str] | None,
        _model_option(
            "NAME:KEY=VALUE",
            "In front of the model: masking, bit-depth, median, gaussian, jpeg or repair.",
        ),
    ] = None
    device: Device = "auto"
    trust: Annotated[
        bool, _model_option(None, "Let the model's file run code of its own.", "--trust")
    ] = False
    timeout: Annotated[float, _server_option("SECONDS", "For each request.")] = 30
    retries: Annotated[int, _server_option("N", "For each request, with growing waits.")] = 8
    rate_limit: Annotated[float | None, _server_option("N", "Requests a second.")] = None
    max_batch: Annotated[int, _server_option("N", "Images in each request.")] = 32

    def load(self, source: str) -> "pa.Model":
        return self.load_all([source])[0]

    def load_all(self, sources: Sequence[str]) -> "list[pa.Model]":
        defences = list(map(pa.defences.parse, self.defence or ()))
        return [
            pa.defended(model, *defences) for model in pa.load_models(sources, **self._parsed())
        ]

    def _parsed(self) -> dict[str, Any]:
        numbers = {
            name: numbers_in(f"--{name}", getattr(self, name))
            for name in ("mean", "std", "threshold")
        }
        rest = {name: value for name, value in vars(self).items() if name != "defence"}
        return rest | numbers | {"classes": _classes(self.classes)}


def with_model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command each field of `ModelOptions` as an option, gathered in `settings`."""
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    shared = inspect.signature(ModelOptions).parameters

    def wrapper(**given: Any) -> Any:
        settings = ModelOptions(**{name: given.pop(name) for name in shared})
        return command(**given, settings=settings)

    update_wrapper(wrapper, command, assigned=("__name__", "__doc__"))
    wrapper.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return wrapper


def numbers_in(option: str, text: str | None) -> Any:
    if text is None:
        return None
    try:
        return [float(part) for part in text.strip("()[] ").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{option} takes numbers such as 0.5,0.5,0.5, not {text!r}") from None


def _classes(text: str | None) -> str | int | None:
    return int(text) if text and text.isdecimal() and not Path(text).is_file() else text
