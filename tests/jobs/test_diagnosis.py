"""A failure is explained in a line after the job's own output."""

import pytest


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("open('data/a.csv')", "data/a.csv exists here, but was not sent\n  try: --data data"),
        ("import os; open(os.path.abspath('data/a.csv'))", "--data data"),
        ("exit('OSError: lib/w.npy not found.')", "--data lib/w.npy"),
        ("open('lib/s.npy')", "add the line !lib/s.npy to .ferryignore"),
        ("open('tables/b.npy')", "--data tables\n"),
        ("__import__('cv2')", "cv2 is not installed\n  try: --with opencv-python-headless"),
        ("exit('torch.OutOfMemoryError: CUDA out of memory. Tried')", "GPU ran out of memory"),
        ("exit('OOM when allocating tensor with shape[9]')", "GPU ran out of memory"),
        ("open('/dev/full', 'wb', 0).write(b'x')", "is full\n  try: ferry clean"),
        ("raise OSError(122, 'Disk quota exceeded')", "your quota on local is full"),
        ("open('data/nowhere.csv')", None),
        ("import os; os.remove('lib/a.py'); open('lib/a.py')", None),
    ],
)
def test_explanations(lab, script, words):
    for path in ("data/a.csv", "lib/a.py", "lib/s.npy", "tables/b.npy"):
        lab.write(path)
    lab.write("lib/w.npy", bytes(2 * 10**6))
    lab.write(".gitignore", "/data\n*.npy")
    lab.write("job.py", script)
    explanation = lab.ferry("run", "job.py", status=1).stderr.partition("failed with status 1")[2]
    assert words in explanation if words else "error" not in explanation
    assert bool(lab.json("show", "latest")["reason"]) == bool(words)


def test_the_hint_for_a_small_ignored_file_sends_it(lab):
    lab.write("configs/base.yaml")
    lab.write("configs/local.yaml", "mine")
    lab.write(".gitignore", "local.*")
    lab.write("job.py", "print(open('configs/local.yaml').read())")
    hint = lab.ferry("run", "job.py", status=1).stderr.partition("add the line ")[2]
    lab.write(".ferryignore", hint.split()[0])
    assert lab.ferry("run", "job.py").stdout == "mine\n"
