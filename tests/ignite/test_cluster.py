"""Real Ignite nodes beside real sshd hosts."""

import pytest

from tests.bed.ignite import Node, make_identity
from tests.bed.waiting import eventually
from tests.distributed.scripts import heard, notes, nothing_is_left, said, write_job
from tests.frameworks.projects import python_with

pytestmark = pytest.mark.heavy

READING = """
import gpuferry
rows = gpuferry.ignite.dataset(fields=["part", "x", "label", "image"])
own, listing = gpuferry.shards(), env["FERRY_SHARDS"]
say(own, {name: [spec.dtype.name, spec.shape.as_list()]
                        for name, spec in rows.element_spec[1].items()})
for key, row in rows.as_numpy_iterator():
    assert row["x"].tolist() == [key, 0.5] and row["image"] == bytes([0, 255])
    assert row["label"].decode() == f"é{key}"
    say(int(key), int(row["part"]))
"""


def refusal(lab, *options, **how):
    return lab.ferry("run", "--python=python3", *options, "job.py", status=125, **how).stderr


def test_each_row_is_read_once_and_from_its_own_node(lab):
    lab.machines("a", "idle", "b", gpus=1)
    a, b = Node(lab, "a"), Node(lab, "b")
    a.fill("rows", 1000, backups=1)
    a.fill("one", 1)
    a.fill("copied", 1, backups="all")
    write_job(
        lab,
        READING
        + """
env["FERRY_SHARDS"] = "others.json"  # as if they had moved away
json.dump(sorted(set(range(64)) - set(own)), open("others.json", "w"))
try: print("others:", len(list(gpuferry.ignite.dataset(fields=["x"]))))
except Exception as error: print("others:", "No queryable nodes" in str(error))
env.update(FERRY_SHARDS=listing, LOCAL_WORLD_SIZE="2")  # as torchrun has it with two GPUs
halves = []
for env["LOCAL_RANK"] in "01":
    values = gpuferry.ignite.dataset(fields=["part"], keys=False).as_numpy_iterator()
    halves.append([value["part"] for value in values])
print("halves:", not set(halves[0]) & set(halves[1]), len(sum(halves, [])) == len(list(rows)))
for fields in (None, ["y"]):
    try: gpuferry.ignite.dataset(fields=fields)
    except ValueError as error: print(error)
""",
    )

    done = lab.ferry("run", python_with("tensorflow"), "--shards=ignite:rows", "job.py")

    workers = said(done.stdout)
    assert sorted(workers) == ["worker 0", "worker 1"]
    assert "1,000 rows of rows, in 64 partitions on 2 nodes" in done.stderr
    for node, worker in ((a, "worker 0"), (b, "worker 1")):
        (partitions, types), *rows = workers[worker]
        assert partitions == node.primaries("rows") == sorted({part for _, part in rows})
        assert types["x"] == ["float64", [None]] and types["part"] == ["int64", []]
    assert sorted(key for _, *rows in workers.values() for key, _ in rows) == list(range(1000))
    assert done.stdout.count("halves: True True") == 2
    assert "seen is (datetime" in done.stdout and "has no field y, only " in done.stdout

    sparse = lab.ferry("run", python_with("tensorflow"), "--shards=ignite:one", "job.py").stdout
    assert sorted(map(len, said(sparse).values())) == [1, 2]
    assert sparse.count("others: True") == 2

    outside = refusal(lab, "--on=a,idle", "--shards=ignite:rows")
    assert f"{len(b.primaries('rows'))} partitions ({b.primaries('rows')[0]}, " in outside
    assert "has no cache Rows" in refusal(lab, "--shards=ignite:Rows")
    assert "PARTITIONED" in refusal(lab, "--shards=ignite:copied")
    assert "no Ignite node listens on port 10801" in refusal(lab, "--shards=ignite:rows:10801")
    lab.write("own.py", "import pyignite")
    planned = lab.ferry("run", "--dry-run", "--shards=ignite:rows", "own.py")
    assert "pyignite>=" in planned.stdout and "not installing" not in planned.stderr
    assert len(lab.json("ls")) == 2 and nothing_is_left(lab)


def test_a_retry_follows_the_partitions_and_never_goes_on_without_rows(lab):
    lab.machines("a", "b", "c")
    a, b = Node(lab, "a"), Node(lab, "b")
    a.fill("safe", 200, backups=1)
    a.fill("frail", 200)
    gate, _ = lab.gate()
    write_job(
        lab,
        f"""
        import gpuferry
        say(gpuferry.shards())
        if not os.path.exists("{gate}"): open("checkpoint", "w"); until("{gate}"); sys.exit(1)
        assert index > 0 or os.path.exists("checkpoint")
        """,
    )
    options = ("--python=python3", "--retries=1", "--env=FERRY_NODE_TIMEOUT=15")
    safe, frail = (
        lab.detach(*options, f"--shards=ignite:{n}", "job.py") for n in ("safe", "frail")
    )
    led_by_b = lab.detach(*options, "--on=b,a,c", "--shards=ignite:safe", "job.py")
    for job in (safe, frail, led_by_b):
        heard(lab, job, "worker 0"), heard(lab, job, "worker 1")

    b.kill()
    eventually(lambda: len(a.primaries("safe")) == 64, 60)
    c = Node(lab, "c")
    eventually(lambda: c.primaries("safe") and c.primaries("frail"), 60)
    gate.touch()

    assert "worker 0 on a; worker 1 on c" in lab.ferry("wait", safe).stderr + notes(lab, safe)
    last = [heard(lab, safe, task, 2)[1][0] for task in ("worker 0", "worker 1")]
    assert last == [a.primaries("safe"), c.primaries("safe")]
    assert "of its 200 rows" in lab.ferry("wait", frail, status=125).stderr
    assert len(heard(lab, frail, "worker 0")) == 1
    for order in ("c,a", "a,c"):  # neither another first host nor another resume forgets them
        resumed = lab.ferry("resume", "--retries=0", "--on", order, frail, status=125)
        assert "of its 200 rows" in resumed.stderr
        frail = "latest"
    assert "no partitions any more" in lab.ferry("wait", led_by_b, status=125).stderr
    assert "worker 0 on a; worker 1 on c" in lab.ferry("resume", led_by_b).stderr


def test_a_node_that_has_restarted_is_not_taken_to_have_no_rows(lab):
    lab.machines("a")
    (node := Node(lab, "a")).fill("rows", 1)
    gate, _ = lab.gate()
    write_job(lab, f"{READING}print('read'); until('{gate}'); list(rows)")
    job = lab.detach(python_with("tensorflow"), "--shards=ignite:rows", "job.py")
    eventually(lambda: "read" in lab.ferry("logs", job).stdout, 90)
    node.kill()
    Node(lab, "a").fill("rows", 0)
    gate.touch()
    lab.ferry("wait", job, status=1)
    assert "has restarted" in notes(lab, job)


def test_a_login_and_tls(lab):
    (host,) = lab.machines("a")
    identity, stranger = make_identity(host.home / "id.pem"), make_identity(host.home / "other.pem")
    Node(lab, "a", identity).fill("rows", 10)
    write_job(lab, READING)
    secrets = {"IGNITE_USER": "ignite", "IGNITE_PASSWORD": "ignite"}
    login = ("--shards=ignite:rows", "--secret=IGNITE_USER", "--secret=IGNITE_PASSWORD")
    trust, proof = "--env=IGNITE_CA_FILE=~/id.pem", "--env=IGNITE_CERT_FILE=id.pem"

    done = lab.ferry("run", python_with("tensorflow"), *login, trust, proof, "job.py", env=secrets)

    assert len(done.stdout.splitlines()) == 11
    wrong = {**secrets, "IGNITE_PASSWORD": "not-this-one"}
    assert "refused the login" in refusal(lab, *login, trust, proof, env=wrong)
    assert "--secret IGNITE_USER" in refusal(lab, login[0], trust, proof)
    assert "IGNITE_CA_FILE=PATH if it uses TLS" in refusal(lab, *login, env=secrets)
    assert "IGNITE_CERT_FILE that it trusts" in refusal(lab, *login, trust, env=secrets)
    for authority, words in ((stranger, "is not trusted"), ("absent", "cannot load")):
        assert words in refusal(
            lab, *login, f"--env=IGNITE_CA_FILE={authority}", proof, env=secrets
        )
