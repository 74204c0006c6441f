"""Python imports this by itself, in every interpreter that a job starts."""

import os
import sys


def _install_hooks() -> None:
    # What `srun` starts for the job has GPUs of its own, and Slurm's choice is final.
    is_new_step = os.environ.get("SLURM_STEP_ID", "") != os.environ.get("FERRY_STEP", "")
    if "FERRY_LEASE" in os.environ and not is_new_step:
        __import__("_ferry_gpus").confine(os.environ["FERRY_LEASE"])
    if "FERRY_ATTEMPT_FOLDER" in os.environ:
        __import__("_ferry_logs").forgive_full_disk(os.environ["FERRY_ATTEMPT_FOLDER"])
    sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "library"))
    if "FERRY_CLUSTER" in os.environ:
        __import__("_ferry_imports").install()
    if "FERRY_SITE" in os.environ:
        import site

        site.addsitedir(os.environ["FERRY_SITE"])


def _import_the_one_this_hides() -> None:
    this = sys.modules.pop(__name__)
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules[__name__] = this
        if error.name != "sitecustomize":
            raise


if __name__ == "sitecustomize":
    _install_hooks()
    _import_the_one_this_hides()
