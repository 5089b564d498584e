"""The peers' gradient attacks, each as a function from float images and labels to float images."""

import foolbox
import torch
import torchattacks
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier


def _foolbox(model, attack, eps):
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=next(model.buffers()).device)
    # `run` is the attack alone; calling the object would also check its results.
    options = {} if eps is None else {"epsilon": eps}
    return lambda images, labels: attack.run(wrapped, images, labels, **options)


def _art(model, kind, example, **options):
    classes = model(example[:1]).shape[1]
    classifier = PyTorchClassifier(
        model,
        torch.nn.CrossEntropyLoss(),
        tuple(example.shape[1:]),
        classes,
        clip_values=(0, 1),
        device_type="gpu" if example.is_cuda else "cpu",
    )

    def run(images, labels):
        attack = kind(classifier, batch_size=len(images), **options)
        changed = attack.generate(images.numpy(force=True), labels.numpy(force=True))
        return torch.from_numpy(changed).to(images.device)

    return run


def fgsm(model, example, eps, steps):
    return {
        "torchattacks": torchattacks.FGSM(model, eps),
        "foolbox": _foolbox(model, foolbox.attacks.LinfFastGradientAttack(), eps),
        "ART": _art(model, evasion.FastGradientMethod, example, eps=eps),
    }


def pgd(model, example, eps, steps):
    step = 2.5 * eps / steps
    return {
        "torchattacks": torchattacks.PGD(model, eps, step, steps),
        "foolbox": _foolbox(model, foolbox.attacks.LinfPGD(abs_stepsize=step, steps=steps), eps),
        "ART": _art(
            model, evasion.ProjectedGradientDescent, example,
            eps=eps, eps_step=step, max_iter=steps, num_random_init=1, verbose=False,
        ),
    }  # fmt: skip


def apgd(model, example, eps, steps):
    return {"torchattacks": torchattacks.APGD(model, eps=eps, steps=100)}


def carlini(model, example, eps, steps):
    """The paper's 9 x 1,000, with its early end to a descent that has stalled.

    torchattacks does not bisect the constant, and ART replaces Adam by a line search.
    """
    attack = foolbox.attacks.L2CarliniWagnerAttack(binary_search_steps=9, steps=1000)
    return {"foolbox": _foolbox(model, attack, None)}
