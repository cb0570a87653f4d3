"""What will run a plan. Each target holds its candidate layouts, its rules and its costs."""

from coshard.errors import InputError
from coshard.targets.base import Target
from coshard.targets.native import Native
from coshard.targets.recsdk import RecSdk
from coshard.targets.torchrec import TorchRec

NATIVE, TORCHREC, RECSDK = Native(), TorchRec(), RecSdk()
_BY_NAME: dict[str, Target] = {target.name: target for target in (NATIVE, TORCHREC, RECSDK)}


def target_named(name: str) -> Target:
    if name not in _BY_NAME:
        raise InputError(f"target must be one of {', '.join(_BY_NAME)}, not {name!r}")
    return _BY_NAME[name]
