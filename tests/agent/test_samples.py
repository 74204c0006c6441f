"""A job's use of resources, and its learning curves."""

import subprocess

import pytest

from gpuferry.agent.store import curves, events
from gpuferry.agent.store.attempts import Task
from gpuferry.agent.store.samples import ResourceHistory, Sample
from gpuferry.core.model.report import JobReport
from gpuferry.core.model.state import State
from gpuferry.jobs import views
from tests.bed import needs


def series_of(folder, samples, seconds=10):
    task = Task(folder, "worker", 0)
    task.path.mkdir(exist_ok=True)
    series = ResourceHistory(task)
    for sample in samples:
        series.add(sample, seconds)
    return ResourceHistory(task)


def test_a_long_run_takes_no_more_space_and_keeps_its_peak_and_shape(tmp_path):
    loads = [100 if n == 777 else 10 if n < 1000 else 50 for n in range(2000)]
    summary = series_of(tmp_path, [Sample(load, None, 5, 64) for load in loads]).summary()
    assert (tmp_path / "worker-0/usage.json").stat().st_size < 8000
    assert (summary["seconds"], summary["gpu_memory_mib"]) == (20_000, None)
    load = summary["gpu_percent"]
    assert (load["peak"], round(load["mean"])) == (100, 30)
    assert (load["course"][0], load["course"][-1]) == (10, 50) and 15 <= len(load["course"]) <= 30


@pytest.mark.parametrize(
    ("sample", "seconds", "gpus", "remark"),
    [
        (Sample(12, 30_000, 99, 64, 1), 90, 1, "GPU 12% busy: the input pipeline may be the limit"),
        (Sample(12, 30_000, 99, 64, 1), 20, 1, None),
        (Sample(95, 30_000, 99, 64, 1), 90, 1, None),
        (Sample(24, 30_000, 99, 64, 1), 90, 4, "at most 1 of its 4 GPUs"),
        (Sample(95, 3072, 99, 64, 1), 90, 1, "GPU memory peaked at 3.0 of 40 GiB"),
        (Sample(0, 4, 99, 64, 0), 90, 1, "GPU 0% busy"),
        (Sample(None, None, 99, 64), 90, 0, None),
    ],
)
def test_waste(tmp_path, sample, seconds, gpus, remark):
    usage = series_of(tmp_path, [sample], seconds).summary()
    found = views.waste(
        JobReport("a", State.RUNNING, usage=usage, gpus=[{"memory_mib": 40960}] * gpus)
    )
    assert [line[: len(remark or "")] for line in found] == [remark] * bool(remark)


def test_a_curve_is_thinned_but_keeps_its_spikes_and_goes_back_with_a_restart():
    points = curves._Points()
    for step in (*range(10_000), *range(6000, 7001)):
        points.add(step, {1234: 10**6, 2345: float("nan")}.get(step, step / 2))
    steps = [step for step, _ in points.listed()]
    assert 100 < len(steps) <= 3 * curves.MOST_STRETCHES and steps == sorted(set(steps))
    assert points.listed()[-1] == (7000, 3500) and steps[0] == 0
    assert {(1234, 10**6), (2345, None)} < set(points.listed())


@pytest.mark.heavy
def test_the_scalars_that_tensorflow_writes_are_read_also_while_unfinished(tmp_path):
    script = """if True:
        import tensorflow as tf
        with tf.summary.create_file_writer(".").as_default():
            tf.summary.scalar("loss", 0.5, step=300)
            tf.summary.histogram("weights", [1.0, 2.0], step=300)
            tf.summary.image("picture", tf.random.uniform([1, 600, 600, 3]), step=300)
            tf.summary.text("words", "none", step=300)
            tf.summary.write("double", tf.constant(0.1, tf.float64), step=301)
            old = tf.compat.v1.Summary(value=[{"tag": "as torch does", "simple_value": 2}])
            tf.summary.experimental.write_raw_pb(old.SerializeToString(), step=302)
    """
    subprocess.run([needs.framework("tensorflow"), "-c", script], cwd=tmp_path, check=True)
    [path] = tmp_path.glob("*.tfevents.*")
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    with open(path, "rb", buffering=0) as file:

        def news():
            return [s for r in events.records_in(file) for s in events.scalars_in(r)]

        assert news() == [("loss", 300, 0.5), ("double", 301, 0.1)]
        path.write_bytes(whole)
        assert news() == [("as torch does", 302, 2)]
