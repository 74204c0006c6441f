"""Pulling, and building on earlier jobs."""

import json
import os
import shutil

import pytest

from tests.bed.waiting import eventually


def names(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".ferry" not in path.parts)
    return sorted(str(path.relative_to(folder)) for path in files)


def sh(script):
    return ("--", "sh", "-c", script)


def test_outputs_are_what_was_made_or_changed(lab, gpu6):
    for name in ("same", "touched", "edited", "removed"):
        lab.write(name, "1234")
    lab.ferry("run", *sh("touch touched new; printf 4321 > edited; rm removed"))
    assert names(lab.runs / "latest") == ["edited", "new"]


def test_choosing_outputs_and_pulling_later(lab, gpu6):
    lab.ferry("run", "--outputs", "*.keras", *sh("mkdir -p a logs; touch a/m.keras logs/x y"))
    assert names(lab.runs / "latest") == ["a/m.keras"]
    assert lab.json("pull", "latest", "logs")["files"] == ["logs/x"]
    assert "no output" in lab.ferry("pull", "latest", "*.pt", status=125).stderr
    lab.ferry("pull", "latest", "--to", lab.folder / "all")
    assert names(lab.folder / "all") == ["a/m.keras", "logs/x", "y"]


def test_pulling_while_it_runs(lab, gpu6):
    gate, wait = lab.gate()
    lab.write("job.py", f"open('c', 'w').write('1'); print()\n{wait}\nopen('c', 'w').write('2')")
    job = lab.detach("--to", ".", "job.py")
    lab.first_line(job)
    lab.ferry("pull", job)
    assert (lab.project / "c").read_text() == "1"
    gate.touch()
    lab.ferry("wait", job)
    assert (lab.project / "c").read_text() == "2"


def test_pulling_into_the_project_never_overwrites_an_edit(lab, gpu6):
    lab.write(".gitignore", "old-model")
    for name in ("kept", "edited", "old-model"):
        lab.write(f"exp/{name}", "before")
    here = {"cwd": lab.project / "exp"}
    job = lab.detach("--to", ".", *sh("echo job | tee kept edited old-model created"), **here)
    lab.write("exp/edited", "mine")
    lab.write("exp/created", "mine")
    assert "kept your exp/edited" in lab.ferry("wait", job).stderr
    local = {name: (lab.project / "exp" / name).read_text() for name in names(lab.project / "exp")}
    assert local == {"kept": "job\n", "old-model": "job\n", "edited": "mine", "created": "mine"}
    assert names(lab.runs / job) == ["exp/created", "exp/edited"]
    assert (lab.runs / f"{job}-replaced" / "exp" / "old-model").read_text() == "before"


def test_a_large_output_is_named_and_left(lab, gpu6):
    said = lab.ferry("run", *sh("truncate -s 3G huge.ckpt; echo 1 > metrics")).stderr
    assert names(lab.runs / "latest") == ["metrics"]
    assert "huge.ckpt (3.2 GB)" in said and "ferry pull" in said


def test_links_cannot_lead_a_pull_out_of_its_folder(lab, gpu6):
    outside, to = lab.folder / "outside", lab.folder / "to"
    outside.mkdir()
    to.mkdir()
    (to / "out").symlink_to(outside)
    script = f"ln -s {outside} abs; ln -s ../.. up; mkdir -p out a/.git; touch out/x a/.git/config"
    said = lab.ferry("run", "--to", to, *sh(script)).stderr
    assert os.listdir(outside) == [] and not list(to.rglob(".git"))
    assert "did not fetch abs" in said and "did not fetch up" in said


def test_a_pull_that_misses_a_file_of_an_ended_job_fails_and_fetches_the_rest(lab):
    job = lab.detach(*sh("mkdir .ferry; touch .ferry/notes model; ln -s /etc outside"))
    assert "did not fetch .ferry/notes" in lab.ferry("wait", job).stderr
    pulled = lab.ferry("pull", "--json", job, status=125)
    assert json.loads(pulled.stdout)["files"] == ["model"]
    assert "error: could not fetch .ferry/notes\n" in pulled.stderr
    raised = lab.python("-c", f"import gpuferry; gpuferry.Job('{job}').pull()", status=1)
    assert "FerryError: could not fetch .ferry/notes" in raised.stderr
    assert "nobody has fetched .ferry/notes;" in lab.json("clean")["kept"][0]["reason"]
    assert "did not fetch outside" in lab.ferry("pull", job, "*", "!notes").stderr
    lab.ferry("shell", job, input=b"mv .ferry/notes notes")
    assert lab.json("pull", job)["files"] == ["model", "notes"]


def test_a_link_into_the_data_comes_back_as_a_link_into_the_projects_data(lab):
    lab.write("data/cats/1.jpg", "cat")
    lab.ferry("run", "--data=data", "--to=.", *sh('mkdir a; ln -s "$(realpath data/cats/1.jpg)" a'))
    assert os.readlink(lab.project / "a/1.jpg") == "../data/cats/1.jpg"


def test_an_earlier_pull_is_not_in_the_way_when_a_file_and_a_folder_change_places(lab):
    gate, _ = lab.gate()
    job = lab.detach(
        *sh(f"""mkdir b; echo old > a; echo old > b/x; echo up
            until [ -e {gate} ]; do sleep 0.02; done
            rm -r a b; mkdir a; echo new | tee a/x b""")
    )
    lab.first_line(job)
    lab.ferry("pull", job)
    gate.touch()
    lab.ferry("wait", job)
    assert names(lab.runs / job) == ["a/x", "b"]
    assert names(lab.runs / f"{job}-replaced") == ["a", "b/x"]
    assert lab.json("clean")["removed"]


@pytest.mark.parametrize("second_host", ["gpu6", "gpu4"])
def test_from_passes_outputs_down_a_chain(lab, gpu6, second_host):
    lab.host("gpu4")
    lab.ferry("run", "--name", "one", *sh("echo 1 > one; touch -d 2020-01-02 one"))
    lab.ferry("run", "--on", second_host, "--from", "one", *sh("echo 2 > two"))
    assert names(lab.runs / "latest") == ["two"]
    done = lab.ferry("run", "--from", "latest", *sh("cat one two; date -r one +%F"))
    assert done.stdout == "1\n2\n2020-01-02\n"


@pytest.mark.parametrize("second_host", ["gpu6", "gpu4"])
def test_rerun_and_resume(lab, gpu6, second_host):
    lab.host("gpu4")
    lab.write("data/d", "old data")
    lab.write("job.sh", 'echo "$1 $A $B $(cat data/d)" >> log; cat log; touch best$B')
    first = lab.detach("--env", "A=1", "--env", "B=1", "--data", "data", "job.sh", "arg")
    lab.ferry("wait", first)
    lab.write("job.sh", "exit 1")
    lab.write("data/d", "new data")
    again = (first, "--on", second_host, "--env", "B=2")
    assert lab.ferry("rerun", *again).stdout == "arg 1 2 old data\n"
    assert lab.ferry("resume", *again).stdout == "arg 1 1 old data\narg 1 2 old data\n"
    assert names(lab.runs / "latest") == ["best1", "best2", "log"]
    assert lab.json("show", "latest")["hosts"] == [second_host]


def test_an_absolute_link_inside_the_job_follows_its_copies(lab):
    lab.write("job.sh", "test -e last && echo 2 > last || { echo 1 > e1; ln -s $PWD/e1 last; }")
    first = lab.detach("job.sh")
    lab.ferry("wait", first)
    lab.ferry("resume", first)
    assert (lab.runs / "latest" / "last").read_text() == "2\n"
    lab.ferry("pull", first)
    assert (lab.runs / first / "last").read_text() == "1\n"


def test_a_running_job_cannot_be_resumed(lab):
    job = lab.detach("--", "sleep", "300")
    assert f"ferry wait {job}" in lab.ferry("resume", job, status=125).stderr


def test_jobs_are_found_by_id_prefix_name_and_from_another_computer(lab, gpu6):
    first, second = (lab.detach("--name", name, *sh("touch out")) for name in ("a b", "other"))
    lab.ferry("wait", "--no-pull", first, second)
    found = [lab.json("show", reference)["id"] for reference in (first[:7], "a b", "latest")]
    assert found == [first, first, second]
    assert "there is no job" in lab.ferry("show", "nothing", status=2).stderr
    desktop = {"env": {"FERRY_HOME": str(lab.folder / "desktop")}, "cwd": lab.home}
    assert lab.json("ls", **desktop) == []
    assert [job["id"] for job in lab.json("ls", "--on", "gpu6", **desktop)] == [second, first]
    lab.ferry("pull", "other", **desktop)
    assert names(lab.home / "ferry-runs" / second) == ["out"]


def test_a_host_cannot_choose_local_secrets_for_a_rerun(lab, gpu6):
    lab.ferry("run", *sh('echo "[$KEY]"'))
    [record] = gpu6.root.glob("jobs/*/0/job.json")
    job = json.loads(record.read_text())
    job["plan"]["spec"]["options"].update(secret=["KEY"])
    record.write_text(json.dumps(job))
    for home in (lab.env["FERRY_HOME"], str(lab.folder / "desktop")):
        env = {"KEY": "hunter2", "FERRY_HOME": home}
        lab.ferry("ls", "--on", "gpu6", env=env)
        assert lab.ferry("rerun", job["plan"]["id"], env=env).stdout == "[]\n"


def test_clean_keeps_what_runs_and_what_was_never_fetched(lab, gpu6):
    lab.write("data/big", os.urandom(10**6))
    gate, wait = lab.gate()
    lab.write("job.py", f"print()\n{wait}\nprint(len(open('data/big', 'rb').read()))")
    fetched, unfetched = (lab.detach(*sh("echo 1 > out")) for _ in range(2))
    lab.ferry("wait", fetched)
    lab.ferry("wait", "--no-pull", unfetched)
    running = lab.detach("--data", "data", "job.py")
    lab.first_line(running)
    assert lab.json("clean", "--older-than", "1h")["removed"] == []
    assert lab.json("clean", "--dry-run")["removed"] == [fetched]
    cleaned = lab.json("clean")
    assert cleaned["removed"] == [fetched]
    assert {kept["id"] for kept in cleaned["kept"]} == {unfetched, running}
    assert lab.json("clean", "--force")["removed"] == [unfetched]
    gate.touch()
    assert lab.ferry("attach", running).stdout == "\n1000000\n"
    assert lab.json("clean")["freed_bytes"] > 10**6
    assert lab.json("ls") == [] and not list(gpu6.root.glob("store/*/*"))


def test_clean_does_not_take_what_an_upload_needs(lab):
    host = lab.host(relay={})
    for number in range(20):
        lab.write(f"part{number}", os.urandom(10**6))
    lab.configure(f'[targets.local]\nroot = "{host.root}"')
    with host.relay.stalling_after(6 * 10**6):
        client = lab.start("run", "--on", "gpu6", *sh("cat part* | wc -c"))
        eventually(lambda: len(list(host.root.glob("store/*/*"))) > 3)
        assert lab.json("clean", "--on", "local", "--force")["freed_bytes"] == 0
    assert client.communicate()[0] == b"20000000\n"


def test_a_checkpoint_in_mid_write_never_replaces_a_whole_one(lab):
    gate, wait = lab.gate()
    lab.write(
        "job.py",
        f"""
        log = open("log", "w", 1); log.write("1\\n"); open("ck", "w").write("whole"); print()
        {wait}
        log.write("2\\n"); ck = open("ck", "wb", 0); ck.write(b"ha"); print("half")
        __import__("time").sleep(300)
        """,
    )
    job = lab.detach("job.py")
    lab.first_line(job)
    assert "still writing log" in lab.ferry("pull", job).stderr
    gate.touch()
    eventually(lambda: "half" in lab.ferry("logs", job).stdout)
    assert list(lab.json("pull", job)["skipped"]) == ["ck"]
    assert [(lab.runs / job / name).read_text() for name in ("ck", "log")] == ["whole", "1\n2\n"]


def test_outputs_outlive_the_store(lab, gpu6):
    lab.write("job.sh", "echo x >> model; cat model")
    lab.ferry("run", "--no-pull", "job.sh")
    shutil.rmtree(gpu6.root / "store")
    assert "model" in lab.json("pull", "latest")["files"]
    assert lab.ferry("resume", "latest").stdout == "x\nx\n"
    assert len(lab.json("clean", "--force")["removed"]) == 2


@pytest.mark.parametrize("change", [{"version": 2}, {"requires": ["telepathy"]}])
def test_a_later_releases_job_is_left_alone(lab, gpu6, change):
    lab.ferry("run", "--", "true")
    [record] = gpu6.root.glob("jobs/*/0/job.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), **change}))
    assert lab.json("ls", "--on", "gpu6") == []
    assert "newer ferry" in lab.ferry("pull", "latest", status=125).stderr
    assert lab.json("clean", "--force")["freed_bytes"] == 0


def test_after_a_resume_on_another_host_the_code_is_no_output(lab, gpu6):
    lab.host("gpu4")
    lab.write("train.py", "open('checkpoint', 'a').write('x'); print('old')")
    lab.ferry("run", "train.py")
    lab.ferry("resume", "latest", "--on", "gpu4")
    assert lab.outputs() == ["checkpoint"]
    lab.write("train.py", "print('new', open('checkpoint').read())")
    assert lab.ferry("run", "--on", "gpu4", "--from", "latest", "train.py").stdout == "new xx\n"


def test_an_edit_that_was_fetched_and_then_undone_is_undone_here_too(lab):
    gate, waiting = lab.gate()
    model = lab.write("model", "first")
    write = "open('model', 'w').write({!r}); print()\n".format
    lab.write("train.py", f"{write('second')}{waiting}\n{write('first')}")
    lab.first_line(job := lab.detach("--to=.", "train.py"))
    lab.ferry("pull", job)
    assert model.read_text() == "second"
    gate.touch()
    lab.ferry("wait", job)
    assert model.read_text() == "first"
