"""Run as a script in a job's environment: does its framework compute on the GPU?

It exits with 0 if so, with REFUTED if not, and with anything else if it could not tell.
"""

import sys

REFUTED = 3


def main(framework: str) -> int:
    devices = __import__("devices")
    try:
        gpu = devices.device(framework, 0)
        errors = [devices.relative_error(gpu, operation) for operation in ("multiply", "convolve")]
    except (AttributeError, ImportError, TypeError):
        raise  # an interface that ferry does not know proves nothing about the GPU
    except Exception as error:
        print(str(error).strip().partition("\n")[0][:300])
        return REFUTED
    print(f"a product and a convolution were off by {max(errors):.1e}")
    return 0 if all(error < devices.TOLERANCE for error in errors) else REFUTED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
