"""A failure is explained in a line after the job's own output."""

import pytest


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("open('data/a.csv')", "data/a.csv exists here, but was not sent\n  try: --data data"),
        ("import os; open(os.path.abspath('data/a.csv'))", "--data data"),
        ("exit('OSError: lib/w.npy not found.')", "--data lib/w.npy"),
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
    for path in ("data/a.csv", "lib/a.py", "lib/w.npy"):
        lab.write(path)
    lab.write(".gitignore", "/data\n*.npy")
    lab.write("job.py", script)
    explanation = lab.ferry("run", "job.py", status=1).stderr.partition("failed with status 1")[2]
    assert words in explanation if words else "error" not in explanation
    assert bool(lab.json("show", "latest")["reason"]) == bool(words)
