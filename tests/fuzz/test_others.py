"""What other programs write: TensorBoard's event files, nvidia-smi's XML and Ignite's replies."""

import io
import struct
import tempfile
from contextlib import suppress

from hypothesis import example, given
from hypothesis import strategies as st

from gpuferry.agent.distributed.data import ignite
from gpuferry.agent.gpus import smi
from gpuferry.agent.store import events
from tests.fuzz import damage


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def event_file(tag, step, value):
    tensor = b"\x08\x02" + field(4, struct.pack("<d", value))
    event = b"\x10" + varint(step) + field(5, field(1, field(1, tag.encode()) + field(8, tensor)))
    return struct.pack("<QI", len(event), 0) + event + bytes(4)


def scalars(content):
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        records = events.records_in(file)
        return [scalar for record in records for scalar in events.scalars_in(record)]


@given(damage.binaries(event_file("loss", 300, 0.5)))
def test_damage_to_an_event_file_spares_what_came_before(content):
    found = scalars(event_file("first", 1, 2) + content)
    assert found[0] == ("first", 1, 2)
    assert {tuple(map(type, scalar)) for scalar in found} == {(str, int, float)}


@given(st.text(), st.integers(0, 2**63), st.floats(allow_nan=False))
def test_a_scalar_is_read_back(tag, step, value):
    assert scalars(event_file(tag, step, value)) == [(tag, step, value)]


SMI = """<nvidia_smi_log><driver_version>550.54.14</driver_version><gpu><uuid>GPU-a</uuid>
<fb_memory_usage><total>40960 MiB</total><used>4 MiB</used></fb_memory_usage>
<mig_mode><current_mig>Enabled</current_mig></mig_mode><mig_devices><mig_device>
<index>0</index><gpu_instance_id>1</gpu_instance_id></mig_device></mig_devices>
<processes><process_info><gpu_instance_id>1</gpu_instance_id><pid>77</pid>
<process_name>python</process_name>
</process_info></processes></gpu></nvidia_smi_log>"""
LISTING = "GPU 0: A100 (UUID: GPU-a)\n  MIG 3g.20gb     Device  0: (UUID: MIG-b)\n"


@given(damage.texts(SMI), damage.texts(LISTING))
@example(SMI.replace("_id>1<", "_id>'<"), LISTING)
@example(SMI.replace("40960", "9" * 400).replace("Enabled", "N/A"), "")
def test_nvidia_smi_gives_gpus_or_a_fault(output, listing):
    report = smi.parse(output, listing)
    assert not (report.fault and report.gpus)
    assert all(gpu.uuid and gpu.nominal_mib >= 0 for gpu in report.gpus)


@given(damage.texts("python </process_name> <gpu>"))
@example("a\n<b")
@example("a</process_name> \n<b")
@example("a</process_name></process_info><b")
def test_the_name_of_a_process_hides_no_gpu(name):
    [gpu] = smi.parse(SMI.replace("python", name), LISTING).gpus
    assert (gpu.uuid, gpu.computing_pids) == ("MIG-b", [77])


class IgniteNode:
    """Stands in for a socket, and gives these replies in turn."""

    def __init__(self, replies):
        self._replies = iter(replies)

    def sendall(self, request):
        self._reply = next(self._replies)

    def makefile(self, mode):
        return io.BytesIO(struct.pack("<i", len(self._reply)) + self._reply)


NODE, SUCCESS = struct.pack("<QQ", 1, 2), bytes(10)
REPLIES = (
    struct.pack("<?BiB", True, 12, 0, 10) + NODE,
    SUCCESS + struct.pack("<qii?iiiiB", 5, 0, 1, True, 1, 99, 0, 1, 10) + NODE + b"\1\0\0\0" * 2,
    SUCCESS + struct.pack("<qi", 5, 1) + NODE + struct.pack("<iiBi2s", 10800, 1, 9, 2, b"n1"),
    SUCCESS + struct.pack("<q", 1000),
)


def ask_ignite(replies):
    client = ignite.Client(IgniteNode(replies), ())
    return client.placement("rows").primaries, client.addresses(), client.rows("rows")


def test_the_replies_that_get_damaged_are_sound():
    node = f"{1:016x}{2:016x}"
    assert ask_ignite(REPLIES) == ({node: [1]}, {node: ["n1:10800"]}, 1000)


@given(st.data(), st.integers(0, len(REPLIES) - 1))
def test_a_reply_of_ignite(data, place):
    replies = [*REPLIES[:place], data.draw(damage.binaries(REPLIES[place])), *REPLIES[place + 1 :]]
    with suppress(ignite.Garbled, ignite.Refused):
        client = ignite.Client(IgniteNode(replies), ())
        client.placement("rows")
        client.addresses()
        client.rows("rows")
