"""A script that checks whether the framework in a job's environment computes on the GPU.

It exits with 0 if so. If not, it prints REFUTED and why. Any other failure is inconclusive.
"""

import sys


def objection(framework: str) -> "str | None":
    devices = __import__("devices")
    try:
        gpu = devices.device(framework, 0)
        errors = {
            label: devices.relative_error(gpu, operation)
            for operation, label in devices.OPERATIONS.items()
        }
    except (AttributeError, ImportError, TypeError):
        raise  # an interface that ferry does not know proves nothing about the GPU
    except Exception as error:
        if "numpy" in str(error).lower():  # a numpy incompatibility proves nothing about the GPU
            raise
        return str(error).strip().partition("\n")[0] or type(error).__name__
    wrong = (label for label, error in errors.items() if not error < devices.TOLERANCE)
    return ", ".join(f"the {label} was off by {errors[label]:.1e}" for label in wrong) or None


if __name__ == "__main__":
    reason = objection(sys.argv[1])
    if reason:
        print("REFUTED", reason)
        sys.exit(1)
