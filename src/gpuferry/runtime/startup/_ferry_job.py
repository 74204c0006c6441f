"""What an interpreter needs to be part of a job."""

import os

# Now, while their folder is on the path: a warm job enters long after that.
_ferry_gpus, _ferry_logs = __import__("_ferry_gpus"), __import__("_ferry_logs")


def enter() -> None:
    # What `srun` starts for the job has GPUs of its own, and Slurm's choice is final.
    is_new_step = os.environ.get("SLURM_STEP_ID", "") != os.environ.get("FERRY_STEP", "")
    if "FERRY_LEASE" in os.environ and not is_new_step:
        _ferry_gpus.confine(os.environ["FERRY_LEASE"])
    if "FERRY_ATTEMPT_FOLDER" in os.environ:
        _ferry_logs.forgive_full_disk(os.environ["FERRY_ATTEMPT_FOLDER"])
    if "FERRY_SEALED" in os.environ:
        __import__("_ferry_seal").enforce(os.environ["FERRY_SEALED"])
    if "FERRY_CLUSTER" in os.environ:
        __import__("_ferry_imports").install()
    if "FERRY_SITE" in os.environ:
        import site

        site.addsitedir(os.environ["FERRY_SITE"])
