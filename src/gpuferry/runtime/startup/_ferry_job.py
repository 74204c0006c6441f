"""Sets up an interpreter inside a job: keeps it on its leased GPUs, and protects its log."""

import errno
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every interpreter
if TYPE_CHECKING:
    from typing import Any

_NAME = b"CUDA_VISIBLE_DEVICES"


def enter() -> None:
    """Apply what the job's variables ask for. A warm job calls this again, after its fork."""
    # What `srun` starts for the job has GPUs of its own, and Slurm's choice is final.
    is_new_step = os.environ.get("SLURM_STEP_ID", "") != os.environ.get("FERRY_STEP", "")
    if "FERRY_LEASE" in os.environ and not is_new_step:
        confine(os.environ["FERRY_LEASE"])
    if "FERRY_ATTEMPT_FOLDER" in os.environ:
        tolerate_full_disk(os.environ["FERRY_ATTEMPT_FOLDER"])
    if "FERRY_SEALED" in os.environ:
        __import__("_ferry_seal").enforce(os.environ["FERRY_SEALED"])
    if "FERRY_CLUSTER" in os.environ:
        __import__("_ferry_imports").install()
    if "FERRY_SITE" in os.environ:
        import site

        site.addsitedir(os.environ["FERRY_SITE"])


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
    """Keep a script on its leased GPUs, whatever it puts in CUDA_VISIBLE_DEVICES."""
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
            while rest:  # unbuffered, Python would not notice that only a part has fitted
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
