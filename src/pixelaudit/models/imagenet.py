"""Class names as model libraries publish them, with WordNet ids where they are ImageNet's."""

from collections.abc import Sequence

from timm.data import ImageNetInfo

from pixelaudit.core.classes import Classes


def imagenet_classes(subset: str = "imagenet-1k") -> Classes:
    info = ImageNetInfo(subset)
    ids = info.label_names()
    lemmas = [info.label_name_to_description(wordnet_id) for wordnet_id in ids]
    return Classes(
        len(ids),
        names=tuple(lemma.split(", ")[0] for lemma in lemmas),
        aliases=tuple((i, lemma, *lemma.split(", ")) for i, lemma in zip(ids, lemmas, strict=True)),
    )


def published_classes(names: Sequence[str]) -> Classes:
    """Libraries spell a few of ImageNet's names in their own way, and those spellings count too."""
    if len(names) == 1000:
        usual = imagenet_classes()
        if sum(map(usual.is_called, range(1000), names)) > 950:
            aliases = tuple((*known, own) for known, own in zip(usual.aliases, names, strict=True))
            return Classes(1000, usual.names, aliases)
    return Classes(len(names), tuple(names))
