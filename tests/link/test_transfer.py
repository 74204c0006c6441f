"""What travels, and what happens when the journey is cut short."""

import os
import random
import signal
import stat
import time
from pathlib import Path

from gpuferry.core.model.tree import FILE, Entry
from gpuferry.core.rpc.protocol import WINDOW_BYTES
from gpuferry.link.staging import StagingArea
from tests.bed.waiting import eventually

MB = 10**6
IN_FLIGHT = 2 * WINDOW_BYTES  # what may arrive out of order, and is then lost with the link


def noise(size):
    return random.Random(size).randbytes(size)


def test_modes_links_and_empty_folders_survive_both_ways(lab, gpu6):
    lab.write("tools/go", "#!/bin/sh\necho went").chmod(0o750)
    lab.write("odd \udcff\nname", "odd")
    (lab.project / "empty").mkdir()
    (lab.project / "near").symlink_to("tools")
    (lab.project / "far").symlink_to(lab.project / "tools" / "go")
    script = """./near/go; stat -c %a tools/go; readlink far; cat odd*; test -d empty &&
        mkdir -p made/hollow && echo x > made/run && chmod 755 made/run && ln -s made/run best"""
    assert lab.ferry("run", "--", "sh", "-c", script).stdout == "went\n750\ntools/go\nodd"
    out = lab.runs / "latest"
    assert lab.outputs() == ["best", "made"]
    assert stat.S_IMODE((out / "made" / "run").stat().st_mode) == 0o755
    assert os.readlink(out / "best") == "made/run"
    assert (out / "made" / "hollow").is_dir()


def test_only_new_content_travels_and_text_is_compressed(lab):
    relay = lab.host(relay={}).relay
    lab.ferry("run", "--on", "gpu6", "--", "true")

    def bytes_sent():
        before = relay.sent
        lab.ferry("run", "--on", "gpu6", "--", "true")
        return relay.sent - before

    lab.write("weights.bin", noise(3 * MB))
    assert 3 * MB < bytes_sent() < 3.1 * MB
    (lab.project / "weights.bin").rename(lab.project / "renamed.bin")
    assert bytes_sent() < 0.1 * MB
    lab.write("table.csv", "0.25,0.5,cat\n" * 20_000)
    assert bytes_sent() < 0.1 * MB


def test_each_job_has_its_own_copy_also_from_a_spare(lab, gpu6):
    for number in range(120):
        lab.write(f"lib/{number}.txt", str(number))
    lab.ferry("run", "--", "sh", "-c", "echo spoiled > lib/1.txt")
    eventually(lambda: list(gpu6.root.glob("spares/[!.]*")))
    (lab.project / "lib" / "2.txt").unlink()
    (lab.project / "lib" / "3.txt").unlink()
    lab.write("lib/3.txt/inner", "folder")
    lab.write("lib/4.txt", "X")
    script = "cd lib; cat 1.txt 3.txt/inner 4.txt; test ! -e 2.txt"
    assert lab.ferry("run", "--", "sh", "-c", script).stdout == "1folderX"
    assert lab.outputs() == []


def test_an_oversized_project_is_refused_at_once(lab, gpu6):
    os.truncate(lab.write("videos/raw.mp4"), 50 * 10**9)
    said = lab.ferry("run", "--", "true", status=125).stderr
    assert "50.0 GB  videos" in said and "--data videos" in said


def test_a_killed_upload_leaves_no_job_and_the_next_goes_on(lab):
    host = lab.host(relay={})
    big = lab.write("data/big", noise(30 * MB))
    command = ("run", "--on", "gpu6", "--data", "data", "--", "cmp", "data/big", big)
    with host.relay.stalling_after(IN_FLIGHT + 11 * MB) as stall:
        client = lab.start(*command)
        stall()
        client.kill()
        lab.hang_up()
        host.relay.cut()  # or the rest of the file would follow from the socket's buffer
    assert lab.json("ls", "--on", "gpu6") == []
    assert all(blob.stat().st_size < MB for blob in host.root.glob("store/*/*"))
    before = host.relay.sent
    lab.ferry(*command)
    assert host.relay.sent - before < 20 * MB


def test_ctrl_c_in_mid_upload_ends_ferry_and_starts_nothing(lab):
    host = lab.host(relay={})
    lab.write("big", noise(30 * MB))
    with host.relay.stalling_after(5 * MB) as stall:
        client = lab.start("run", "--on", "gpu6", "--", "true")
        stall()
        time.sleep(0.3)  # for the buffers to fill, so that it is in the middle of a frame
        client.send_signal(signal.SIGINT)
    assert client.wait() == 130
    assert lab.json("ls", "--on", "gpu6") == []


def test_an_upload_outlasts_a_cut_link(lab):
    host = lab.host(relay={})
    big = lab.write("big", noise(30 * MB))
    with host.relay.stalling_after(IN_FLIGHT + 2 * MB) as stall:
        client = lab.start("run", "--on", "gpu6", "--", "cmp", "big", big)
        stall()
        host.relay.cut()
    assert b"going on with an earlier upload" in client.communicate()[1]
    assert (client.returncode, host.logins) == (0, 2)
    assert len(lab.json("ls", "--on", "gpu6")) == 1


def test_a_file_that_changes_as_it_is_sent_arrives_whole(lab):
    host = lab.host(relay={})
    big = lab.write("big", noise(30 * MB))
    with host.relay.stalling_after(MB) as stall, open(big, "r+b") as file:
        client = lab.start("run", "--on", "gpu6", "--", "cmp", "big", big)
        stall()
        os.pwrite(file.fileno(), b"edit", 30 * MB - 4)
    assert client.wait() == 0


def test_a_file_that_is_edited_while_the_link_is_down_arrives_whole(lab):
    host = lab.host(relay={})
    big = lab.write("big", noise(30 * MB))
    with host.relay.stalling_after(5 * MB) as stall, open(big, "r+b") as file:
        client = lab.start("run", "--on", "gpu6", "--", "cmp", "big", big)
        stall()
        os.pwrite(file.fileno(), b"edit", 30 * MB - 4)
        host.relay.cut()
    assert client.wait() == 0 and len(lab.json("ls")) == 1
    assert not list(host.root.glob("partial/*"))


def test_launches_side_by_side_send_shared_content_once(lab):
    host = lab.host(relay={})
    relay, beside = host.relay, lab.host("beside", relay={}, home=host.home).relay
    big = lab.write("big", noise(20 * MB))
    with relay.stalling_after(2 * MB) as stall:
        first = lab.start("run", "--on", "gpu6", "--", "cmp", "big", big)
        stall()
        second = lab.start("run", "--on", "beside", "--", "cmp", "big", big)
        assert any(b"another launch is sending" in line for line in second.stderr)
    assert (first.wait(), second.wait()) == (0, 0)
    assert relay.sent + beside.sent < 23 * MB


def test_a_killed_pull_leaves_no_half_file_and_the_next_goes_on(lab):
    host = lab.host(relay={})
    original = lab.folder / "model"
    original.write_bytes(noise(30 * MB))
    lab.ferry("run", "--on", "gpu6", "--no-pull", "--", "cp", original, "model")
    with host.relay.stalling_after(IN_FLIGHT + 12 * MB) as stall:
        client = lab.start("pull", "latest")
        stall()
        eventually(lambda: any(p.stat().st_size > 11 * MB for p in lab.runs.glob(".partial/*/*")))
        client.kill()
        lab.hang_up()
    assert lab.outputs() == []
    assert lab.json("clean", "--on", "gpu6")["removed"] == []
    before = host.relay.received
    lab.ferry("pull", "latest")
    assert host.relay.received - before < 20 * MB
    assert (lab.runs / "latest" / "model").read_bytes() == original.read_bytes()
    assert not (lab.runs / ".partial").exists()


def test_a_folder_of_small_files_appears_whole_and_a_killed_pull_of_it_goes_on(lab):
    host = lab.host(relay={})
    content = {f"{number}.png": os.urandom(MB // 10) for number in range(100)}
    for name, data in content.items():
        lab.write(f"../frames/{name}", data)
    lab.ferry("run", "--on=gpu6", "--no-pull", "--", "cp", "-r", lab.project / "../frames", ".")
    with host.relay.stalling_after(9 * MB) as stall:
        client = lab.start("pull", "latest")
        stall()
        eventually(lambda: len(list(lab.runs.glob(".partial/*/*/*.png"))) > 70)
        client.kill()
        lab.hang_up()
    assert lab.outputs() == []
    [subfolder] = lab.runs.glob(".partial/*/*")
    inode, before = subfolder.stat().st_ino, host.relay.received
    (subfolder / "0.png").write_text("damaged")
    lab.ferry("pull", "latest")
    landed = lab.runs / "latest/frames"
    assert host.relay.received - before < 5 * MB and landed.stat().st_ino == inode
    assert {path.name: path.read_bytes() for path in landed.iterdir()} == content
    assert not (lab.runs / ".partial").exists()


def test_files_that_are_staged_but_not_asked_for_do_not_land_with_their_folder(lab):
    script = "mkdir a; touch a/v.txt a/x.txt a/X.txt a/y.bin 'a/z?.txt' a/.w.txt"
    job = lab.detach("--", "sh", "-c", script)
    lab.until(job, "succeeded")
    staging = StagingArea(lab.runs / ".partial" / job, {"a/y.bin": Entry(FILE)})
    Path(staging.prepare("a/y.bin")).write_text("half")
    lab.ferry("pull", job, "*.txt")
    landed = {path.name for path in (lab.runs / job / "a").iterdir()}
    assert landed == {"v.txt", "x.txt", "X.txt", "z?.txt", ".w.txt"}


def test_a_staging_area_that_cannot_be_made_fails_the_pull(lab):
    job = lab.detach("--", "touch", "model")
    lab.until(job, "succeeded")
    lab.runs.mkdir(exist_ok=True)
    (lab.runs / ".partial").symlink_to(lab.folder / "unmounted/scratch")
    assert ".partial" in lab.ferry("pull", job, status=125).stderr


def test_data_is_shared_read_only_and_mended_if_written_to(lab, gpu6):
    outside = lab.folder / "datasets"
    outside.mkdir()
    (outside / "a.csv").write_text("1,2")
    (lab.project / "data").symlink_to(outside)
    lab.write(".gitignore", "data")
    gate = lab.folder / "gate"
    spoil = f"""cd data; stat -c %a . a.csv; chmod u+w . a.csv; echo 9,9 | tee a.csv b
        until test -e {gate}; do sleep .05; done; cat b"""
    spoiler = lab.detach("--data", "data", "--", "sh", "-c", spoil)
    eventually(lambda: lab.ferry("logs", spoiler).stdout == "555\n444\n9,9\n")
    for _ in range(2):
        assert lab.ferry("run", "--data", "data", "--", "sh", "-c", "cat data/*").stdout == "1,2"
    gate.touch()
    lab.ferry("wait", spoiler)
    kept = ["data.written"] if os.geteuid() == 0 else []  # whom the modes would not have stopped
    assert lab.outputs() == kept and all(lab.outputs(f"latest/{k}") == ["a.csv", "b"] for k in kept)
    assert len(list(gpu6.root.glob("data/*"))) == 2


def test_an_env_file_is_not_sent_as_data(lab):
    lab.write("conf/keys", "KEY=hunter2")
    lab.write("conf/plain")
    options = ("--data", "conf", "--env-file", "conf/keys")
    assert lab.ferry("run", *options, "--", "ls", "conf/").stdout == "plain\n"


def test_links_and_caches_lead_out_of_the_job_and_are_not_pulled(lab, gpu6):
    (gpu6.home / "imagenet").write_text("pictures")
    options = ("--link", "in/set=~/imagenet", "--cache", "cache", "--", "sh", "-c")
    lab.ferry("run", *options, "cp in/set cache/kept")
    assert lab.ferry("run", *options, "cat cache/kept").stdout == "pictures"
    assert lab.outputs() == []


def test_a_link_that_leaves_the_project_is_said_and_not_followed(lab, gpu6):
    (lab.project / "data").symlink_to(lab.home)
    done = lab.ferry("run", "-q", "--", "ls")
    assert done.stdout == "ferry.toml\n"
    assert "--data data" in done.stderr and "--link data=" in done.stderr


def test_a_job_is_not_forgotten_when_the_link_dies_before_the_hosts_first_word(lab, gpu6):
    lab.ferry("run", "--", "true")  # so that the next request goes out without waiting
    gate, _ = lab.gate()
    deaf = lab.write(
        "../deaf-ssh",
        f"""\
        #!/bin/bash
        exec 3<&0
        {lab.env["FERRY_SSH"]} "$@" <&3 >/dev/null 2>&1 &
        [[ " $* " = *" -G "* ]] && exit
        until [ -e {gate} ]; do sleep 0.02; done
        exit 255
        """,
    )
    deaf.chmod(0o755)
    run = ("run", "--name", "unheard", "--", "touch", str(gate))
    said = lab.ferry(*run, env={"FERRY_SSH": str(deaf)}, status=125).stderr
    assert "ferry ls shows whether" in said
    assert "unheard" in [job["name"] for job in lab.json("ls")]


def test_a_job_is_not_forgotten_when_its_reply_is_lost_to_what_reads_as_a_crash(lab, gpu6):
    lab.ferry("run", "--", "true")
    gate, _ = lab.gate()
    crashing = lab.write(
        "../crashing-ssh",
        f"""\
        #!/bin/bash
        [[ " $* " = *" -G "* ]] && exec {lab.env["FERRY_SSH"]} "$@"
        exec 3<&0
        {lab.env["FERRY_SSH"]} "$@" <&3 2>/dev/null | {{ grep -am1 ready; exec cat >/dev/null; }} &
        until [ -e {gate} ]; do sleep 0.02; done
        echo 'Traceback (most recent call last):' >&2
        """,
    )
    crashing.chmod(0o755)
    run = ("run", "--name", "unheard", "--", "touch", str(gate))
    said = lab.ferry(*run, env={"FERRY_SSH": str(crashing)}, status=125).stderr
    assert "crashed" in said and "ferry ls shows whether" in said
    assert "unheard" in [job["name"] for job in lab.json("ls")]
