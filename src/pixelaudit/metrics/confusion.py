"""What a model's answers on clean, labelled images say about whether the two belong together."""

from collections import Counter, defaultdict
from statistics import fmean

from pixelaudit.core.classes import Classes
from pixelaudit.metrics.rates import exact_interval, sign_test

# Skill is the share of the way from chance to perfect, in accuracy with classes weighted alike.
_NO_SKILL, _LITTLE_SKILL, _SOME_SKILL = 0.02, 0.1, 0.5
_FEWEST_ALL_WRONG, _FEWEST_ONE_ANSWER, _FEWEST_MISSED, _FEWEST_FOR_CHANCE = 5, 8, 3, 10
# The share of their images that goes to the wrong class, for a ring of classes and for a lone one.
_MOST, _NEARLY_ALL = 0.75, 0.85
_FALSE_ALARMS = 0.05
_ADVICE = (
    "Check that the labels count from 0 (--first-label) and are in the model's order (--classes); "
    "its mean, std, scale and channel order; its size; and its weights"
)


class Confusion:
    """How often each label got each answer."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self.answers: dict[int, Counter[int]] = defaultdict(Counter)

    def add(self, label: int, prediction: int) -> None:
        self.answers[label][prediction] += 1

    @property
    def total(self) -> int:
        return sum(counts.total() for counts in self.answers.values())

    @property
    def right(self) -> int:
        return sum(counts[label] for label, counts in self.answers.items())

    def usual_answer(self, label: int) -> int:
        """In a tie, the label itself."""
        counts = self.answers[label]
        return max(counts, key=lambda answer: (counts[answer], answer == label))

    def shows_skill(self) -> bool:
        """Whether further images could hardly bring the accuracy down to chance."""
        return self.right > 0 and (len(self.answers) < 2 or self._skill()[1] > _LITTLE_SKILL)

    def problem(self) -> str:
        """Why the model and the labels do not belong together, or nothing."""
        if self._is_at_chance():
            return (
                f"gets {self.right} of {self.total} clean images right, which is near chance: it "
                f"does no better than chance or than always naming the commonest class. "
                f"{self._likeliest_cause()}{_ADVICE}"
            )
        if misplaced := self._misplaced():
            return f"does not agree with the labels. {misplaced}{_ADVICE}"
        return ""

    def _skill(self) -> tuple[float, float, float]:
        """With its 95% interval. Chance is what the same answers would get, in any order."""
        rows = [(label, counts, counts.total()) for label, counts in self.answers.items()]
        accuracy = fmean(counts[label] / total for label, counts, total in rows)
        among_labels = (
            sum(count for answer, count in counts.items() if answer in self.answers) / total
            for _, counts, total in rows
        )
        chance = fmean(among_labels) / len(rows)
        # The number of images in equal classes that would give as sure an estimate.
        effective = len(rows) ** 2 / sum(1 / total for _, _, total in rows)
        figures = accuracy, *exact_interval(accuracy * effective, effective)
        value, low, high = ((figure - chance) / (1 - chance) for figure in figures)
        return value, low, high

    def _is_at_chance(self) -> bool:
        if not self.right:
            return self.total >= _FEWEST_ALL_WRONG
        if len(self.answers) < 2:  # one class may just be a hard one
            return False
        has_one_answer = len(set().union(*self.answers.values())) == 1
        if has_one_answer and self.total >= _FEWEST_ONE_ANSWER:
            return self.total - self.right >= _FEWEST_MISSED
        skill, low, high = self._skill()
        is_low = skill <= _LITTLE_SKILL and low <= _NO_SKILL and high < _SOME_SKILL
        return is_low and self.total >= _FEWEST_FOR_CHANCE

    def _likeliest_cause(self) -> str:
        shifts, answers = Counter[int](), Counter[int]()
        for label, counts in self.answers.items():
            answers += counts
            shifts.update({label - answer: count for answer, count in counts.items()})
        [(shift, shifted)], [(favourite, given)] = shifts.most_common(1), answers.most_common(1)
        if given > 0.8 * self.total and len(self.answers) > 1:
            name = self._classes.name(favourite)
            return f"It nearly always answers class {name}, as with wrong preprocessing. "
        if abs(shift) == 1 and shifted > 0.6 * self.total and self._classes.count > 2:
            return f"The labels are mostly one {'above' if shift > 0 else 'below'} its answers. "
        return self._misplaced()

    def _misplaced(self) -> str:
        """Classes whose images go to one other class, too surely for it to be bad luck."""
        goes_to = {label: self.usual_answer(label) for label in self.answers}
        for label in sorted(label for label, answer in goes_to.items() if answer != label):
            ring = _ring_from(label, goes_to)
            for group, least in ((ring, _MOST), ([label], _NEARLY_ALL)):
                moved = sum(self.answers[member][goes_to[member]] for member in group)
                stayed = sum(self.answers[member][member] for member in group)
                total = sum(self.answers[member].total() for member in group)
                is_sure = sign_test(moved, stayed) / 2 < _FALSE_ALARMS / len(self.answers)
                if group and moved >= least * total and is_sure:
                    return self._misplaced_in_words(label, goes_to[label], len(group))
        return ""

    def _misplaced_in_words(self, label: int, answer: int, ring: int) -> str:
        own, other = (repr(self._classes.name(index)) for index in (label, answer))
        if ring == 2:
            return f"The classes {own} and {other} are swapped, as with another order of classes. "
        counts = self.answers[label]
        return (
            f"It takes {counts[answer]} of {counts.total()} images of {own} for {other}, as with "
            "another order of classes. "
        )


def _ring_from(label: int, goes_to: dict[int, int]) -> list[int]:
    """The classes that take each other's places in turn; none if the chain does not come back."""
    ring = [label]
    while (following := goes_to.get(ring[-1])) is not None and following not in ring:
        ring.append(following)
    return ring if following == label else []
