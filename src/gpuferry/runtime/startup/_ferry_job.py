"""Keeps a job's Python on its leased GPUs, and running when the disk under its log is full."""

import errno
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every interpreter
if TYPE_CHECKING:
    from typing import Any

_DEVICES, _ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"


def enter() -> None:
    """Apply what the job's variables ask for. A warm job calls this again, after its fork."""
    # A step that the job starts with `srun` gets its GPUs from Slurm, so it is not confined.
    is_new_step = os.environ.get("SLURM_STEP_ID", "") != os.environ.get("FERRY_STEP", "")
    if "FERRY_LEASE_DEVICES" in os.environ and not is_new_step:
        confine(os.environ["FERRY_LEASE_DEVICES"], os.environ.get("FERRY_LEASE", ""))
    if "FERRY_ATTEMPT_FOLDER" in os.environ:
        tolerate_full_disk(os.environ["FERRY_ATTEMPT_FOLDER"])
    if "FERRY_SEALED" in os.environ:
        __import__("_ferry_seal").enforce(os.environ["FERRY_SEALED"])
    if "FERRY_CLUSTER" in os.environ:
        __import__("_ferry_imports").install()
    if "--only-this-user" in getattr(sys, "argv", ()) and "FERRY_TENSORBOARD" in os.environ:
        __import__("_ferry_tensorboard").answer_only_this_user()
    if "FERRY_SITE" in os.environ:
        import site

        site.addsitedir(os.environ["FERRY_SITE"])


def translate(wanted: str, devices: "list[str]", uuids: "list[str]") -> str:
    """Return the leased `devices` that a value of CUDA_VISIBLE_DEVICES stands for.

    A leased GPU stands for itself, so translating again in a child process changes nothing. Other
    numbers wrap around, so that "GPUs 4 and 5 are mine" means both of a lease of two, and never the
    CPU. As in CUDA, a negative number or a word ends the list.
    """
    by_position = _by_position(devices)
    chosen: "list[str]" = []
    for entry in map(str.strip, wanted.split(",")):
        if entry in devices:
            named = [entry]
        elif entry.isdigit():
            named = by_position[int(entry) % max(len(devices), 1) :][:1]
        elif entry.startswith(("GPU-", "MIG-")):
            named = [device for device, uuid in zip(devices, uuids) if uuid.startswith(entry)]
        else:
            break
        chosen += [device for device in named + devices if device not in chosen][:1]
    return ",".join(chosen) if chosen or not wanted.startswith("-") else wanted


def _by_position(devices: "list[str]") -> "list[str]":
    """Order a lease so that 0, 1, 2... are all different GPUs, and a leased number is itself."""
    positions = [str(position) for position in range(len(devices))]
    others = (device for device in devices if device not in positions)
    return [position if position in devices else next(others) for position in positions]


def confine(devices: str, uuids: str) -> None:
    """Keep a script on its leased GPUs, whatever it puts in CUDA's variables."""
    lease = [[name for name in names.split(",") if name] for names in (devices, uuids)]
    # In another order, the same numbers would mean other GPUs.
    given = {_DEVICES: devices, _ORDER: "PCI_BUS_ID"}
    environ = type(os.environ)
    set_item, delete_item, putenv = environ.__setitem__, environ.__delitem__, os.putenv

    def confined(name: "str | bytes", value: "Any") -> "Any":
        name = os.fsdecode(name)
        if name not in given or not isinstance(value, (str, bytes)):
            return value
        allowed = translate(os.fsdecode(value), *lease) if name == _DEVICES else given[name]
        return allowed if isinstance(value, str) else os.fsencode(allowed)

    def set_confined(self: "os._Environ[str]", name: str, value: str) -> None:
        set_item(self, name, confined(name, value))

    def delete_confined(self: "os._Environ[str]", name: str) -> None:
        # Python must see it unset: DeepSpeed then counts the host's GPUs to check GPU numbers.
        delete_item(self, name)
        if os.fsdecode(name) in given:  # to CUDA, unset would mean every GPU of the host
            putenv(name, given[os.fsdecode(name)])

    for owner, attribute, replacement in (
        (environ, "__setitem__", set_confined),
        (environ, "__delitem__", delete_confined),
        (os, "putenv", lambda name, value: putenv(name, confined(name, value))),
    ):
        setattr(owner, attribute, replacement)
    for name, value in given.items():  # a launcher or a shell script may have set them
        os.environ[name] = os.environ.get(name, value)


def tolerate_full_disk(log_folder: str) -> None:
    """Keep a `print` to the job's log from ending a training because the disk is full."""
    for stream in (sys.stdout, sys.stderr):
        try:
            is_log = os.path.dirname(os.readlink(f"/proc/self/fd/{stream.fileno()}")) == log_folder
        except (AttributeError, OSError):
            continue
        if is_log:
            _drop_writes_when_full(
                getattr(stream.buffer, "raw", stream.buffer), os.path.join(log_folder, "gap")
            )


def _drop_writes_when_full(file: "Any", gap_mark: str) -> None:
    write = file.write

    def write_or_drop(data: bytes) -> "Any":
        rest = whole = memoryview(data).cast("B")
        try:
            while rest:  # an unbuffered stream would not notice a partial write
                rest = rest[write(rest) :]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            _touch(gap_mark)
        return len(whole)

    file.write = write_or_drop


def _touch(path: str) -> None:
    try:  # noqa: SIM105  # since importing `contextlib` is slow too
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError:
        pass
