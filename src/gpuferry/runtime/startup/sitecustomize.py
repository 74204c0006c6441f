"""Starts ferry's hooks in every interpreter of a job. Python imports this file by itself."""

import os
import sys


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
    sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "library"))
    __import__("_ferry_job").enter()
    _import_the_one_this_hides()
