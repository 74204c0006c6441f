"""From Enter to TensorFlow's first op, with `--warm` and typed on the host itself."""

from benchmarks.figures import Figure, medians
from benchmarks.launch import first_line, write_project
from tests.bed import needs


def measure(lab):
    python = needs.framework("tensorflow")
    write_project(lab)
    lab.write("train.py", "import tensorflow as tf\nprint(int(tf.add(1, 2)), flush=True)")
    host = lab.host("gpu6", relay={"round_trip_s": 0.03})
    ferry = f"{lab.command[0]} run --on {host.name} --python {python}"

    def timing(command):
        def once():
            seconds, line = first_line(lab, f"{command} train.py")
            assert line == "3"
            return seconds

        return once

    warm, cold, bare = medians(*map(timing, (f"{ferry} --warm", ferry, python)))
    for what, seconds, target in (("with --warm", warm, 0.3), ("without", cold, None)):
        detail = f"{seconds:.2f} s; python on the host {bare:.2f} s"
        yield Figure(f"first op {what}", seconds / bare, "x", detail, at_most=target)
