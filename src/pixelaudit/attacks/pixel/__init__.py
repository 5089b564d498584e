"""The adaptive few-pixel search."""

from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from pixelaudit.attacks.base import PixelAttack, Search, Shape, Task
from pixelaudit.attacks.pixel.climb import Climb
from pixelaudit.attacks.pixel.fewest import fewest_pixels
from pixelaudit.attacks.pixel.patience import USUAL_QUERIES


class Pixel(PixelAttack):
    """Learns from its probes where the image is sensitive, and reads scores only.

    `pixels="min"` looks for the fewest pixels. With `give_up` it leaves an image early if it is
    far from being fooled; it is more patient when `queries` is above the default of 1,000.
    """

    name: ClassVar[str] = "pixel"

    pixels: PositiveInt | Literal["min"] = Field(default=1, union_mode="left_to_right")
    give_up: bool = True

    @property
    def max_pixels(self) -> int | None:
        return None if self.pixels == "min" else self.pixels

    @property
    def stops_at_success(self) -> bool:
        return self.pixels != "min" and self.stop == "success"

    @property
    def sets_one_pixel_at_a_time(self) -> bool:
        return True

    def default_queries(self, shape: Shape) -> int:
        # What is beyond the usual is only spent on finding a first example, and on pruning.
        return USUAL_QUERIES * (4 if self.pixels == "min" else 1)

    def search(self, task: Task) -> Search:
        climb = Climb(
            task,
            guided=self.needs_gradients,
            one_pixel=self.pixels == 1,
            effort=self.queries or USUAL_QUERIES,
            searches_on=self.stop == "never" and self.pixels != "min",
        )
        if self.pixels == "min":
            return (yield from fewest_pixels(climb, self.give_up))
        while not (self.give_up and climb.patience.has_run_out(self.pixels)):
            yield from climb.round(self.pixels)
            if climb.is_stuck:
                return "tried all"
        return "gave up"


class PixelGrad(Pixel):
    """The same search, which also looks first where the gradient is steep."""

    name: ClassVar[str] = "pixel-grad"
    needs_gradients: ClassVar[bool] = True
