"""A job packed for machines that have pixelaudit and its libraries, but not the user's files."""

import sys
from dataclasses import replace

from ray import cloudpickle

from pixelaudit.core.errors import InputError, one_line
from pixelaudit.engine.plan import Config
from pixelaudit.models.code import is_users_module


def pack(config: Config) -> bytes:
    known = {"__main__", *cloudpickle.cloudpickle.list_registry_pickle_by_value()}
    # The user's own modules travel with the model; an installed one is only named.
    own = filter(is_users_module, list(sys.modules.values()))
    added = {module for module in own if module.__name__ not in known}
    try:
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        parcel: bytes = cloudpickle.dumps(moved(config, "cpu"))
        return parcel
    except Exception as error:
        raise InputError(
            f"{config.model.name} cannot be sent to Ray's workers ({one_line(error)}): drop --ray"
        ) from error
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def unpack(parcel: bytes, device: str) -> Config:
    try:
        config: Config = cloudpickle.loads(parcel)
    except Exception as error:
        raise InputError(
            f"a Ray worker cannot load the model ({one_line(error)}): give each the same "
            "pixelaudit and libraries as this machine"
        ) from error
    return moved(config, device)


def can_use_gpu(config: Config) -> bool:
    return hasattr(config.model.backend, "on") and config.model.wanted_device != "cpu"


def moved(config: Config, device: str) -> Config:
    if (on := getattr(config.model.backend, "on", None)) is None:
        return config
    return replace(config, model=replace(config.model, backend=on(device)))
