"""GPUs through `nvidia-smi -q -x`."""

from __future__ import annotations

import re
import subprocess
from xml.etree import ElementTree

from gpuferry.agent.gpus.model import Gpu, GpuProcess, Report


def read(program: str) -> Report:
    done = subprocess.run([program, "-q", "-x"], capture_output=True, text=True, errors="replace")
    return parse(done.stdout + done.stderr)


def parse(output: str) -> Report:
    # With a GPU lost, complaints surround the XML and the exit status is not 0.
    document = re.search(r"<nvidia_smi_log>.*</nvidia_smi_log>", output, re.DOTALL)
    if not document:
        if "No devices were found" in output:
            return Report()
        return Report(fault=output.strip().partition("\n")[0] or "nvidia-smi printed nothing")
    try:
        # Process names are other people's text, and not always escaped.
        log = ElementTree.fromstring(re.sub(r"<process_name>.*</process_name>", "", document[0]))
    except ElementTree.ParseError as error:
        return Report(fault=f"nvidia-smi printed malformed XML ({error})")
    gpus = [_parse_gpu(index, element) for index, element in enumerate(log.findall("gpu"))]
    return Report(gpus, log.findtext("driver_version"))


def _parse_gpu(index: int, element: ElementTree.Element) -> Gpu:
    uuid = element.findtext("uuid", "").strip()
    name = element.findtext("product_name", "unknown").strip()
    memory = element.findtext("fb_memory_usage/total", "")
    if not uuid.startswith("GPU-"):
        return Gpu(index, f"unknown-{index}", name, fault="the driver cannot identify it")
    return Gpu(
        id=index,
        uuid=uuid,
        name=name,
        memory_total_mib=_number(memory),
        memory_used_mib=_number(element.findtext("fb_memory_usage/used")),
        processes=[
            GpuProcess(
                pid=_number(process.findtext("pid")) or 0,
                computes=process.findtext("type", "C").strip() != "G",
                memory_mib=_number(process.findtext("used_memory")),
            )
            for process in element.findall("processes/process_info")
        ],
        fault=memory.strip() if re.search("lost|error|reset", memory, re.IGNORECASE) else None,
    )


def _number(text: str | None) -> int | None:
    match = re.match(r"\s*(\d+)", text or "")
    return int(match[1]) if match else None
