"""Hosts with a network namespace each: finding the way between them, and losing one."""

import re
import time

import pytest

from tests.bed.waiting import eventually
from tests.distributed.scripts import heard, notes, nothing_is_left, said, write_job

pytestmark = pytest.mark.heavy

IMPATIENT = "--env=FERRY_NODE_TIMEOUT=4"


def counting_job(lab):
    """The chief adds to its checkpoint in each attempt. Returns what lets the job end."""
    gate, _ = lab.gate()
    write_job(
        lab,
        f"""
        before = os.path.exists("checkpoint") and open("checkpoint").read()
        say(os.uname().nodename, before)
        if index == 0: open("checkpoint", "w").write(f"of attempt {{attempt}}")
        until("{gate}")
        """,
    )
    return gate


def under_way(lab, *options):
    job = lab.detach(IMPATIENT, *options, "job.py")
    heard(lab, job, "worker 0"), heard(lab, job, "worker 1")
    lab.hang_up()
    return job


def test_an_interface_that_leads_nowhere_is_passed_over(lab):
    lab.machines("a", "b")
    for name in "ab":  # the same address on both, as Docker has it
        lab.switch.ip(name, "link add docker0 type bridge", "addr add 172.17.0.1/16 dev docker0")
        lab.switch.ip(name, "link set docker0 up", "link set eth0 down", "link set eth0 name slow0")
        lab.switch.ip(name, "link add fast0 type veth peer name fast1", "link set slow0 up")
        lab.switch.ip(name, f"addr add 10.9.0.{ord(name)}/24 dev fast0", "link set fast0 up")
    write_job(lab, "say(config['cluster']['worker'], env['NCCL_SOCKET_IFNAME'])")

    done = lab.ferry("run", "--nodes=2", "--launcher=tf", "job.py")

    [[workers, interface]] = said(done.stdout)["worker 1"]
    assert [worker.split(":")[0] for worker in workers] == list(lab.switch.addresses.values())
    assert interface == "=slow0"


def test_the_pair_that_cannot_connect_is_named_before_any_script_runs(lab):
    lab.machines("a", "b", "c", gpus=1)
    lab.switch.ip("b", f"route add unreachable {lab.switch.addresses['c']}")
    done = lab.ferry("run", "--nodes=3", "--", "echo", "ran", status=125)
    assert re.search("b cannot connect to c|c cannot connect to b", done.stderr) and not done.stdout
    assert nothing_is_left(lab)


def test_a_host_that_the_coordinator_cannot_reach_is_named_and_ends_by_itself(lab):
    lab.machines("a", "b", gpus=1)
    lab.switch.ip("a", f"route add unreachable {lab.switch.addresses['b']}")
    done = lab.ferry("run", "--nodes=2", "--", "echo", "ran", status=125)
    assert "a cannot connect to b" in done.stderr and not done.stdout
    assert nothing_is_left(lab)


def test_a_spare_takes_the_place_of_a_dead_node(lab):
    _, b, _ = lab.machines("a", "b", "c", gpus=1)
    gate = counting_job(lab)
    job = under_way(lab, "--nodes=2", "--retries=1")
    b.stop()
    assert heard(lab, job, "worker 1", 2)[1] == ["c", "of attempt 1"]
    gate.touch()
    assert lab.until(job, "succeeded")["hosts"] == ["a", "c"]
    assert "the node b was lost" in notes(lab, job)


def test_a_cut_off_node_ends_the_job_in_time_and_nobody_keeps_a_gpu(lab):
    lab.machines("a", "b", gpus=1)
    counting_job(lab)
    job = under_way(lab, "--nodes=2")
    lab.switch.unplug("b")
    done = lab.ferry("wait", job, status=125)
    assert "the node b was lost: it was silent for 4s" in done.stderr
    eventually(lambda: {gpu["state"] for gpu in lab.json("gpus")} == {"free"})
    assert nothing_is_left(lab, 30)


def test_a_short_break_in_the_network_goes_unnoticed(lab):
    lab.machines("a", "b")
    gate = counting_job(lab)
    job = under_way(lab, "--nodes=2", "--env=FERRY_NODE_TIMEOUT=20")
    lab.switch.unplug("b")
    gate.touch()
    time.sleep(3)
    lab.switch.replug("b")
    lab.ferry("wait", job)


def test_with_a_shared_home_resume_goes_on_without_the_coordinating_node(lab):
    a, _, _ = lab.machines("a", "b", "c", gpus=1, home=lab.folder / "shared")
    gate = counting_job(lab)
    launch = lab.ferry("run", "-d", IMPATIENT, "--nodes=2", "job.py")
    heard(lab, job := launch.stdout.strip(), "worker 0"), heard(lab, job, "worker 1")
    a.stop()
    eventually(lambda: not lab.task_processes())
    assert "a, which coordinated it, fell silent" in lab.until(job, "lost")["reason"]
    gate.touch()
    words = said(lab.ferry("resume", job).stdout)
    assert words["worker 0"] == [["b", "of attempt 1"]] and "shared" not in launch.stderr


def test_without_one_resume_goes_on_once_that_node_is_back(lab):
    a, _ = lab.machines("a", "b", gpus=1)
    gate = counting_job(lab)
    job = under_way(lab, "--nodes=2")
    a.stop()
    lab.until(job, "lost")
    assert "once a is back" in lab.ferry("show", job).stdout
    assert "cannot reach a" in lab.ferry("wait", job, status=125).stderr
    assert not lab.task_processes()
    a.start()
    gate.touch()
    resumed = lab.ferry("resume", job).stdout
    assert said(resumed)["worker 1"] == [["b", "of attempt 1"]]
    no_ssh = {"FERRY_SSH": f"sh -c 'touch {lab.folder}/called'"}
    assert lab.ferry("logs", "latest", env=no_ssh).stdout == resumed
    assert not (lab.folder / "called").exists()


def test_a_lost_nodes_partitions_go_to_their_replicas_or_fail_the_job_by_name(lab):
    hosts = lab.machines("a", "b", "c")
    for host, names in zip(hosts, ["pq", "qrs", "rs"], strict=True):
        (host.home / "data").mkdir()
        for name in names:
            (host.home / "data" / name).write_text(name)
    write_job(lab, "import gpuferry; say(*(p[-1] for p in gpuferry.shards())); time.sleep(300)")
    job = under_way(lab, "--shards=data/*", "--retries=2")
    hosts[1].stop()
    shares = [heard(lab, job, f"worker {n}", 2)[1] for n in (0, 1)]
    assert shares == [["p", "q"], ["r", "s"]]
    hosts[2].stop()
    assert "has a copy of r, s" in lab.ferry("wait", job, status=125).stderr
