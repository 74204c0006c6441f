"""What people type: durations, sizes, times, grids and tables of trials."""

import csv
import io
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.quantities import format_duration, format_size
from gpuferry.plan import sweeps, units
from gpuferry.plan.times import as_typed, format_moment, parse_moment
from tests.fuzz import damage

NOW = 1_901_098_860  # the day before Berlin's clocks go forward, in 2030


@pytest.fixture(params=["Europe/Berlin", "America/St_Johns"])
def zone(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


@given(damage.texts("1h30m", "2.5 hours", "1-02:03:04", "01:30:00", "1:30", "30"))
def test_a_duration(text):
    with suppress(UsageError):
        assert 0 <= units.parse_duration(text) <= units.LONGEST_S


@given(st.integers(0, units.LONGEST_S))
def test_a_duration_that_is_shown_can_be_typed(seconds):
    lost_s = seconds - units.parse_duration(format_duration(seconds))
    assert 0 <= lost_s < (1 if seconds < 3600 else 60 if seconds < 86400 else 3600)


@given(st.floats(-1e9, 0))
def test_a_duration_between_two_clocks_that_disagree_is_none(seconds):
    assert format_duration(seconds) == "0s"


@given(damage.texts("20G", "1.5 TiB", "500mb", "30"))
def test_a_size(text):
    with suppress(UsageError):
        assert 0 < units.parse_size(text) < 2**63


@given(st.integers(0, 10**18))
def test_a_size_is_shown_to_a_twentieth_of_its_unit(size):
    figure, name = format_size(size).split()
    unit = 1000 ** ["B", "kB", "MB", "GB", "TB"].index(name)
    assert abs(float(figure) - size / unit) < 0.0501 and (float(figure) < 1000 or name == "TB")


@given(damage.texts("550.54.14", "8.6", "sm_86"))
def test_a_driver_and_a_capability(text):
    for parse in (units.parse_driver, units.parse_capability):
        with suppress(UsageError):
            assert all(int(part) >= 0 for part in parse(text).split("."))


@pytest.mark.usefixtures("zone")
@given(
    damage.texts(
        "tomorrow at 2:30", "mon 2 p.m.", "in 2h", "2030-10-27 02:30", "2031-01-31T14:00:00+01:00"
    )
)
@example("9999-12-31T23:59-23:00")
@example("9999-12-31 23:59")
@example("0001-01-01 00:00")
def test_a_time(text):
    with suppress(UsageError):
        moment = parse_moment(text, NOW)
        assert moment >= NOW - 120 and format_moment(moment)


@pytest.mark.usefixtures("zone")
@given(st.integers(0, 10**7).map(lambda minutes: NOW + 60 * minutes))
def test_a_time_that_is_suggested_can_be_typed(moment):
    assert parse_moment(as_typed(moment), NOW) == moment


@given(
    damage.texts("lr=log:1e-5..1e-2", "seed=01..10", "x=0.5..2", 'units=[64,64],"a,b",1..3'),
    st.sampled_from([None, 3]),
)
@example("x=" + "1..9999," * 9999 + "1", None)
def test_a_grid(text, draws):
    with suppress(UsageError):
        sweep, _ = sweeps.build([text], draws, None, 0)
        assert 0 < len(sweep.rows) <= sweeps.MAX_TRIALS


@given(st.floats(allow_nan=False, allow_infinity=False).map(abs))
@example(1e308)
def test_what_is_drawn_from_a_range_lies_in_it(reach):
    with suppress(UsageError):
        sweep, _ = sweeps.build([f"x={-reach}..{reach}"], 3, None, 0)
        assert all(abs(float(value)) / 1.00001 <= reach for [value] in sweep.rows)


@given(st.integers(-(10**20), 10**20), st.integers(0, 3))
@example(2**53 + 1, 1)
def test_a_range_of_seeds_is_exact(low, more):
    sweep, _ = sweeps.build([f"seed={low}..{low + more}"], None, None, 0)
    assert sweep.rows == [[str(low + step)] for step in range(more + 1)]


def read_table(content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trials.csv").write_bytes(content)
        return sweeps.read_table(Path(folder, "trials.csv"), sweeps.MAX_TRIALS)


TABLES = ('lr,net\n0.1,"a,b"\n0.2,c\n', "Trials\n;lr;net\n0;0.1;a\n")


@given(damage.texts(*TABLES).map(str.encode) | damage.binaries(TABLES[0].encode("utf-16")))
def test_a_table_of_trials(content):
    with suppress(UsageError):
        names, rows = read_table(content)
        assert names and all(len(row) == len(names) for row in rows)


cells = st.text('ab1.,"é ', min_size=1, max_size=5).map("x{}x".format)


@given(st.lists(st.lists(cells, min_size=2, max_size=2), min_size=1, max_size=4))
def test_a_table_that_a_program_wrote_is_read_back(rows):
    csv.writer(text := io.StringIO()).writerows([["lr", "net"], *rows])
    assert read_table(text.getvalue().encode()) == (["lr", "net"], rows)
