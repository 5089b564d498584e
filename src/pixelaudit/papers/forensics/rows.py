"""The paper's attacks, and its figures for them."""

from typing import Literal, NamedTuple

INCEPTION, VGG, RESNET = "InceptionV3", "VGG19", "ResNet50"
TF_UNIT = 127.5  # grey levels


class Row(NamedTuple):
    """`eps` is in the network's Keras units, as the paper states it."""

    network: str
    method: Literal["FGSM", "PGD", "CW-L2", "CW-Linf"]
    is_targeted: bool
    eps: float = 0
    confidence: int = 0

    def __str__(self) -> str:
        eps = f"{self.eps:g}" if self.eps >= 1 else f"{self.eps * TF_UNIT:g}/127.5"
        settings = {"CW-L2": f" confidence={self.confidence}", "CW-Linf": ""}
        return self.method + settings.get(self.method, f" eps={eps}")


def transfer_rows(network: str, is_targeted: bool) -> list[Row]:
    """Those of Tables 1 and 5, and FGSM."""
    eps = 16 if is_targeted else 8
    units = [eps, eps / TF_UNIT] if network == INCEPTION else [eps]
    return [
        Row(network, "FGSM", is_targeted, units[-1]),
        *(Row(network, "PGD", is_targeted, value) for value in units),
        *(Row(network, "CW-L2", is_targeted, confidence=value) for value in (0, 100)),
        Row(network, "CW-Linf", is_targeted),
    ]


# Mean L-inf, and the per cent wrong on InceptionV3, VGG19 and ResNet50.
TRANSFER = {
    Row(INCEPTION, "PGD", False, 8): (1.99, 100, 100, 100),
    Row(INCEPTION, "PGD", False, 8 / TF_UNIT): (0.06, 100, 19, 14),
    Row(INCEPTION, "CW-L2", False): (0.02, 100, 17, 12),
    Row(INCEPTION, "CW-L2", False, confidence=100): (0.27, 100, 22, 17),
    Row(INCEPTION, "CW-Linf", False): (1.00, 100, 97, 100),
    Row(VGG, "PGD", False, 8): (8.00, 34, 100, 31),
    Row(VGG, "CW-L2", False): (2.22, 6, 100, 11),
    Row(VGG, "CW-Linf", False): (144.52, 100, 100, 100),
    Row(RESNET, "PGD", False, 8): (8.00, 36, 42, 100),
    Row(RESNET, "CW-L2", False): (1.68, 9, 17, 100),
    Row(RESNET, "CW-Linf", False): (144.35, 100, 100, 100),
    Row(INCEPTION, "PGD", True, 16): (1.99, 100, 100, 100),
    Row(INCEPTION, "PGD", True, 16 / TF_UNIT): (0.13, 100, 18, 17),
    Row(INCEPTION, "CW-Linf", True): (0.96, 100, 100, 100),
    Row(VGG, "PGD", True, 16): (16.00, 30, 100, 41),
    Row(VGG, "CW-Linf", True): (150.79, 100, 100, 100),
    Row(RESNET, "PGD", True, 16): (16.00, 36, 63, 100),
}
# Table 2: the largest L-inf.
LIMITS = {
    Row(INCEPTION, "FGSM", False, 2): 2.0,
    Row(INCEPTION, "FGSM", False, 4): 2.0,
    **{Row(name, "FGSM", False, 150): 150.0 for name in (VGG, RESNET)},
    **{Row(name, "FGSM", False, 160): 151.061 for name in (VGG, RESNET)},
}
# Table 3: the mean minimum and maximum of each channel. None is the clean images.
EXTREMES = {
    None: (-0.979, 0.967, -0.979, 0.963, -0.989, 0.949),
    Row(INCEPTION, "PGD", False, 8 / TF_UNIT): (-0.916, 0.978, -0.915, 0.975, -0.922, 0.960),
    Row(INCEPTION, "PGD", True, 16 / TF_UNIT): (-0.850, 0.984, -0.847, 0.982, -0.859, 0.968),
    Row(INCEPTION, "PGD", False, 1): (0.000, 0.999, 0.000, 1.000, 0.000, 0.999),
    Row(INCEPTION, "PGD", True, 2): (0.000, 1.000, 0.000, 1.000, 0.000, 1.000),
}
# Table 4: the mean number of zeros in a clean image, and in a CW-L-inf example.
ZEROS = {INCEPTION: (0.1, 178_270.6), RESNET: (0.0, 149_604.3), VGG: (0.0, 149_654.5)}
# Table 6, in Caffe's units and order: the least, mean, most and deviation of each extreme.
CLEAN_EXTREMES = {
    ("blue", "minimum"): (-103.939, -101.169, -35.985, 7.071),
    ("blue", "maximum"): (9.487, 141.940, 151.061, 18.517),
    ("green", "minimum"): (-116.779, -112.059, -14.248, 9.091),
    ("green", "maximum"): (-0.869, 131.574, 138.221, 14.501),
    ("red", "minimum"): (-123.680, -119.012, 10.679, 10.617),
    ("red", "maximum"): (9.242, 125.397, 131.320, 13.575),
}
