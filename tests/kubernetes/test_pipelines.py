"""Steps that wait as suspended Jobs, for a trigger pod to release them."""

import json

from tests.bed.kubernetes import ON_KUBERNETES
from tests.bed.waiting import eventually

pytestmark = ON_KUBERNETES

UNTIL_TOLD = "echo up; until [ -e /tmp/go ]; do sleep .1; done; "


def tell(k8s, job):
    for pod in k8s.running(job):
        k8s.kubectl("exec", pod, "--", "sh", "-c", ": > /tmp/go")


def test_with_no_client_a_sweep_inherits_and_the_steps_after_its_failure_are_removed(lab, k8s):
    lab.write("ferry.toml", "gpus = 0")
    with k8s.inbox() as inbox:
        first = lab.detach("--", "sh", "-c", f"{UNTIL_TOLD} echo 3 > status")
        trial = ("--", "sh", "-c", "read status < status; exit $((status * {n}))")
        sweep = lab.json("sweep", "-d", "--from", first, "--grid=n=0,1", *trial)["id"]
        doomed = lab.detach("--after", sweep, "--notify", inbox.url, "--", "true")
        account = f"--as=system:serviceaccount:{k8s.name}:ferry-{doomed}-trigger"
        assert k8s.kubectl("auth", "can-i", "--list", account).count("jobs.batch") == 1
        assert f"[ferry-{doomed}]" in k8s.kubectl("auth", "can-i", "--list", account)
        # One that is released too early waits all the same.
        k8s.kubectl("patch", f"job/ferry-{sweep}", '--patch={"spec": {"suspend": false}}')
        eventually(lambda: len(k8s.pods(sweep)) == 3)
        k8s.evict(*k8s.holders())
        tell(k8s, first)
        [post] = eventually(lambda: inbox.posts, 120)
    assert f"job {sweep}, which it waited for, failed with status 3" in post["text"]
    kinds = "jobs,pods,secrets,serviceaccounts,roles,rolebindings"
    eventually(lambda: doomed not in json.dumps([each["metadata"] for each in k8s.get(kinds)]))
    assert lab.json("show", sweep)["trials"] == {"succeeded": 1, "failed": 1}
    assert lab.json("show", doomed)["state"] == "cancelled"


def test_a_step_ends_if_its_trigger_is_deleted_and_without_the_rights_the_client_waits(lab, k8s):
    lab.write("ferry.toml", "gpus = 0")
    first = lab.detach("--", "sh", "-c", UNTIL_TOLD)
    step = lab.detach("--after", first, "--", "true")
    k8s.kubectl("delete", f"job/ferry-{step}-trigger", "--wait=false")
    assert "which was to start it, is gone" in lab.ferry("wait", step, status=125).stderr
    last_rule = (
        len(next(r for r in k8s.get("roles") if r["metadata"]["name"] == "ferry")["rules"]) - 1
    )
    removal = json.dumps([{"op": "remove", "path": f"/rules/{last_rule}"}])
    k8s.kubectl("patch", "role/ferry", "--type=json", f"--patch={removal}")
    refused = lab.ferry("run", "-d", "--after", first, "--", "true", status=125)
    assert "you may not create roles, create rolebindings" in refused.stderr
