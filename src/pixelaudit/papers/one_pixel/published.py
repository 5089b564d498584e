"""The paper's figures, in per cent unless named otherwise."""

from pixelaudit.papers.one_pixel.experiments import CIFAR, IMAGENET, KAGGLE

NAMES = {"allconv": "AllConv", "nin": "NiN", "vgg16": "VGG16"}
ACCURACY = {"allconv": 85.6, "nin": 87.2, "vgg16": 83.3, "alexnet": 57.3}

# By data, network and pixels.
UNTARGETED = {
    (CIFAR, "allconv", 1): (22.60, 56.57),  # success, confidence
    (CIFAR, "nin", 1): (35.20, 60.08),
    (CIFAR, "vgg16", 1): (31.40, 53.58),
    (IMAGENET, "alexnet", 1): (16.04, 22.91),
}
TARGETED = {
    (CIFAR, "allconv", 1): (3.41, 54.58, 22.67),  # success, confidence, any of the nine targets
    (CIFAR, "nin", 1): (4.78, 55.18, 32.00),
    (CIFAR, "vgg16", 1): (5.63, 51.19, 30.33),
    (KAGGLE, "allconv", 1): (19.82, 79.40, 68.71),
    (KAGGLE, "nin", 1): (23.15, 75.02, 71.66),
    (KAGGLE, "vgg16", 1): (16.48, 67.67, 63.53),
    (KAGGLE, "allconv", 3): (40.57, 79.17, 86.53),
    (KAGGLE, "nin", 5): (44.00, 77.09, 86.34),
}
# Mean evaluations, and the mean change of a channel in grey levels.
COST = {
    (KAGGLE, "allconv", 1): (16_000, 123),
    (KAGGLE, "nin", 1): (12_400, 133),
    (KAGGLE, "vgg16", 1): (20_000, 145),
    (IMAGENET, "alexnet", 1): (25_600, 158),
}
# On Kaggle's images: success and confidence.
AGAINST_RANDOM = {
    "de": {"allconv": (68.71, 79.40), "nin": (71.66, 75.02), "vgg16": (63.53, 67.67)},
    "random": {"allconv": (49.70, 87.73), "nin": (41.72, 75.83), "vgg16": (15.57, 59.90)},
}
# Success, confidence, and the pixels changed.
RIVALS: dict[str, dict[str, tuple[float, float, int]]] = {
    "de": {"nin": (35.20, 60.08, 1), "vgg16": (31.40, 53.58, 1)},
    "lsa": {"nin": (97.89, 72, 33), "vgg16": (97.98, 77, 30)},
    "fgsm": {"nin": (93.67, 93, 1024), "vgg16": (90.93, 90, 1024)},
}
