"""What a job has used, in words: its figures, and what it appears to waste."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuferry.agent.records import Json

_BLOCKS = "▁▂▃▄▅▆▇█"
_LONG_ENOUGH_S = 60  # before which it may only be starting
_LOW_LOAD_PERCENT = 40
_SMALL_SHARE = 0.25


class Figure(NamedTuple):
    key: str
    title: str
    unit: str
    scale: float = 1  # from what is stored to that unit
    least_top: float = 0  # of its chart

    def text(self, value: float) -> str:
        return f"{value:.0f}%" if self.unit == "%" else f"{value * self.scale:.2f} {self.unit}"


FIGURES = (
    Figure("gpu_percent", "GPU load", "%", least_top=100),
    Figure("gpu_memory_mib", "GPU memory", "GiB", 1 / 1024),
    Figure("cpu_percent", "CPU", "%", least_top=100),
    Figure("ram_mib", "RAM", "GiB", 1 / 1024),
)


def sparkline(course: Sequence[float | None], top: float) -> str:
    return "".join(
        " " if value is None else _BLOCKS[min(int(value / (top or 1) * 8), 7)] for value in course
    )


def waste(report: Json) -> list[str]:
    used, gpus = report.get("usage"), report["gpus"]
    if not used or used["seconds"] < _LONG_ENOUGH_S or not used["gpu_percent"]:
        return []
    load, memory, busy = used["gpu_percent"], used["gpu_memory_mib"], used["busy_gpus"]["peak"]
    if not load["peak"]:
        return ["GPU 0% busy: if the job needs none, --gpus 0 frees it"]
    remarks = []
    if busy < len(gpus):
        remarks.append(f"at most {busy:.0f} of its {len(gpus)} GPUs worked at once: ask for fewer")
    elif load["mean"] < _LOW_LOAD_PERCENT:
        remarks.append(f"GPU {load['mean']:.0f}% busy: the input pipeline may be the limit")
    size_mib = min((gpu.get("memory_mib") or 0 for gpu in gpus), default=0)
    if memory and memory["peak"] < _SMALL_SHARE * size_mib and not report.get("shares"):
        remarks.append(
            f"GPU memory peaked at {memory['peak'] / 1024:.1f} of {size_mib / 1024:.0f} GiB: "
            "a larger batch would fit, or a smaller GPU would do"
        )
    return remarks
