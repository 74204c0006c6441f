"""The jobs, and a patient user who sends each and asks again until there is an answer."""

import json
import re
import shlex
import time

from tests.drill import job as program
from tests.drill.evidence import DISTRIBUTED, SINGLE, SWEEP, Order
from tests.drill.ground import HOST, KUBERNETES, PACKAGES, POOL, TARGETS

_PATIENCE_S = 300
_OPTIONS = {SINGLE: [], SWEEP: ["--grid=n=1,2"], DISTRIBUTED: ["--nodes=2", "--launcher=none"]}
_UNKNOWN = re.compile(r"has no job|there is no job|holds no jobs of yours")


def orders(chance, number):
    return [_order(chance, f"job{index}") for index in range(number)]


def _order(chance, name):
    [target] = chance.choices(TARGETS, [7, 5, 6, 1])
    [kind] = chance.choices([SINGLE, SWEEP, DISTRIBUTED], [8, 1, 0 if target == HOST else 1.5])
    return Order(
        name=name,
        target=target,
        seconds=chance.choice((0, 0.2, 0.5, 1.5)),
        size=chance.choice((1000, 1000, 50_000, 600_000)),
        statuses=chance.choices([(0,), (3,), (3, 0)], [8, 1, 1])[0],
        in_shell=chance.random() < 0.4,
        is_attached=(is_attached := chance.random() < 0.6),
        pulls_at_once=chance.random() < 0.2,
        cancel_after_s=None if is_attached or chance.random() < 0.75 else chance.random(),
        kind=kind,
        package=chance.choice(PACKAGES) if chance.random() < 0.05 else None,
    )


class User:
    def __init__(self, ground, evidence):
        self._ground = ground
        self._evidence = evidence

    def see_through(self, case):
        self._submit(case)
        if case.job and case.order.cancel_after_s is not None:
            time.sleep(case.order.cancel_after_s)
            self._insist(case, lambda status, *_: status == 0, "cancel", case.job)
        if case.job:
            self.collect(case)

    def collect(self, case):
        if case.stdout is None:
            self._note_ending(case, self._insist(case, _has_followed, "attach", case.job))
        if answer := self._insist(case, _has_fetched, "wait", "--json", case.job):
            [case.report] = json.loads(answer[1])
        if not case.order.pulls_at_once:
            self._insist(case, _has_pulled, "pull", case.job)

    def find(self, cases):
        """Those whose client died before naming them. `ls` has to know, with no --on."""
        answer = self._insist(cases[0], lambda status, *_: status == 0, "ls", "--json", "--all")
        ids = {job["name"]: job["id"] for job in json.loads(answer[1])} if answer else {}
        for case in cases:
            case.job = ids.get(case.order.name, case.job)
        return [case for case in cases if case.job]

    def _submit(self, case):
        order = case.order
        with open(case.project / "input", "r+b") as edited:  # in place, which needs no room
            edited.write(program.content(order.name, "input", 4096))
        name = order.name + {SINGLE: "", SWEEP: "t{n}", DISTRIBUTED: "w"}[order.kind]
        words = (self._ground.witness, name, order.seconds, order.size, *order.statuses)
        what = ["job.py", *map(str, words)]
        if order.in_shell:
            what = ["--", "sh", "-c", f"python {shlex.join(what)}; exit $?"]
        options = ["--on", order.target, "--name", order.name]
        options += ["--gpus", "0" if order.target == KUBERNETES else "1"]
        options += _OPTIONS[order.kind]
        if order.package:
            options += ["--with", order.package, "--env", f"DRILL_PACKAGE={order.package}"]
        options += ["--no-pull"] * (not order.pulls_at_once)
        options += ["--retries", str(len(order.statuses) - 1), *["-d"] * (not order.is_attached)]
        command = "sweep" if order.kind == SWEEP else "run"
        status, stdout, stderr = answer = self._ferry(case, command, *options, *what)
        named = re.search(r"^ferry: job (\w+) on ", stderr, re.M) or re.match(r"(\w{8})\n", stdout)
        if named:
            case.job = named[1]
            has_followed = order.is_attached and _has_followed(*answer)
            self._note_ending(case, has_followed and answer)
            if order.target == POOL:  # where it may have moved, and so have a new id
                case.job = [case.job, *re.findall(r"the job is now (\w+) there", stderr)][-1]
                if order.is_attached and not has_followed:
                    self.find([case])
        elif status > 0 and "ferry ls shows whether" not in stderr:
            case.was_refused = True
            time.sleep(1)  # or one full disk would swallow the whole list
        else:
            self.find([case])

    def _note_ending(self, case, answer):
        if answer:
            case.exit_status, case.stdout, case.stderr = answer

    def _insist(self, case, is_answer, *arguments):
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline and not case.is_gone:
            answer = self._ferry(case, *arguments)
            if is_answer(*answer):
                return answer
            case.is_gone = bool(_UNKNOWN.search(answer[2]))
            time.sleep(0.5)
        return None

    def _ferry(self, case, *arguments):
        answer = self._ground.ferry(*arguments, cwd=case.project)
        words = re.sub(r"(?m)^(\[.*\] )?job\w+ \d stderr .*\n", "", answer[2])
        self._evidence.complaints.append((f"{case.order.name}: {arguments[0]}: {answer[0]}", words))
        return answer


def _has_followed(status, _, stderr):
    """To the job's end, and with no trouble of the client's own that would change its status."""
    return status >= 0 and not _has_own_trouble(stderr)


def _has_fetched(status, stdout, stderr):
    return status >= 0 and stdout and not _has_own_trouble(stderr)


def _has_pulled(status, _, stderr):
    """Or `clean` came first, in which case the check of the outputs shows whether any were lost."""
    is_to_repeat = re.search("did not fetch the outputs of .*cannot reach", stderr)  # a lost node
    return (status == 0 and not is_to_repeat) or "has been cleaned" in stderr


def _has_own_trouble(stderr):
    trouble = r"cannot reach|could not fetch|the outputs need|gone silent"
    trouble += "|the disk here is full|a bug in|agent crashed"
    return bool(re.search(f"error: .*({trouble})", stderr) or _UNKNOWN.search(stderr))
