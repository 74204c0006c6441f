"""Keeps a script on its leased GPUs, whatever it puts in CUDA_VISIBLE_DEVICES."""

import os

TYPE_CHECKING = False  # importing `typing` would slow the start of every interpreter
if TYPE_CHECKING:
    from typing import Any

_NAME = b"CUDA_VISIBLE_DEVICES"


def translate(wanted: str, lease: "list[str]") -> str:
    """Read `wanted` as though the leased GPUs were the only ones in the machine.

    Numbers wrap around, so that "GPUs 4 and 5 are mine" means both of a lease of two, and never the
    CPU. As in CUDA, a negative number or a word ends the list. A lease from Slurm is of numbers
    itself, and those stay as they are.
    """
    chosen: "list[str]" = []
    for device in wanted.split(","):
        device = device.strip()
        if not (device.isdigit() or device.startswith(("GPU-", "MIG-"))):
            break
        if device in lease:
            named = [device]
        elif device.isdigit():
            named = lease[int(device) % max(len(lease), 1) :][:1]
        else:
            named = [uuid for uuid in lease if uuid.startswith(device)]
        chosen += [uuid for uuid in named + lease if uuid not in chosen][:1]
    return ",".join(chosen) if chosen or not wanted.startswith("-") else wanted


def confine(lease: str) -> None:
    leased = [uuid for uuid in lease.split(",") if uuid]
    environ = type(os.environ)
    set_item, delete_item, putenv = environ.__setitem__, environ.__delitem__, os.putenv

    def confined(name: "str | bytes", value: "Any") -> "Any":
        if not isinstance(value, (str, bytes)) or os.fsencode(name) != _NAME:
            return value
        translated = translate(os.fsdecode(value), leased)
        return translated if isinstance(value, str) else os.fsencode(translated)

    def set_confined(self: "os._Environ[str]", name: str, value: str) -> None:
        set_item(self, name, confined(name, value))

    def delete_confined(self: "os._Environ[str]", name: str) -> None:
        delete_item(self, name)
        if os.fsencode(name) == _NAME:  # unset would mean every GPU of the host
            putenv(_NAME, lease)

    for owner, attribute, replacement in (
        (environ, "__setitem__", set_confined),
        (environ, "__delitem__", delete_confined),
        (os, "putenv", lambda name, value: putenv(name, confined(name, value))),
    ):
        setattr(owner, attribute, replacement)
    # A shell script may have set it on the way here.
    os.environ[_NAME.decode()] = os.environ.get(_NAME.decode(), lease)
