"""Reads GPUs from the output of `nvidia-smi -q -x`."""

from __future__ import annotations

import re
import subprocess
from xml.etree import ElementTree

from gpuferry.core.model.gpu import NO_INSTANCES, PROHIBITED, Gpu, GpuProcess, Report

# A process name is another user's text, which is not always escaped and can have several lines.
_PROCESS_NAME = re.compile(
    r"<process_name>(?:(?!</process_info>)[\s\S])*</process_name>(?!.*</process_name>)"
    r"|<process_name>.*</process_name>"
)


def read(program: str) -> Report:
    def ask(*arguments: str) -> str:
        done = subprocess.run(
            [program, *arguments], capture_output=True, text=True, errors="replace"
        )
        return done.stdout + done.stderr

    output = ask("-q", "-x")
    # The XML lacks compute capabilities and MIG instances' UUIDs, so each takes another query.
    # Older drivers refuse the query for capabilities.
    listing = ask("-L") if "<current_mig>Enabled" in output else ""
    report = parse(output, listing)
    answer = ask("--query-gpu=index,compute_cap", "--format=csv,noheader") if report.gpus else ""
    capabilities = dict(re.findall(r"^(\d+), (\d+\.\d+)$", answer, re.MULTILINE))
    gpus = [gpu._replace(capability=capabilities.get(str(gpu.id))) for gpu in report.gpus]
    return report._replace(gpus=gpus)


def parse(output: str, listing: str = "") -> Report:
    # With a GPU lost, warnings surround the XML and the exit status is not 0.
    document = re.search(r"<nvidia_smi_log>.*</nvidia_smi_log>", output, re.DOTALL)
    if not document:
        if "No devices were found" in output:
            return Report()
        return Report(fault=output.strip().partition("\n")[0] or "nvidia-smi printed nothing")
    try:
        log = ElementTree.fromstring(_PROCESS_NAME.sub("", document[0]))
    except ElementTree.ParseError as error:
        return Report(fault=f"nvidia-smi printed malformed XML ({error})")
    gpus = [
        device
        for index, element in enumerate(log.findall("gpu"))
        for device in _devices(_parse_gpu(index, element), element, listing)
    ]
    return Report(gpus, log.findtext("driver_version"))


def _parse_gpu(index: int, element: ElementTree.Element) -> Gpu:
    uuid = element.findtext("uuid", "").strip()
    name = element.findtext("product_name", "unknown").strip()
    memory = element.findtext("fb_memory_usage/total", "")
    mode = element.findtext("compute_mode", "").strip()
    is_lost = re.search("lost|error|reset", memory, re.IGNORECASE)
    if not uuid.startswith("GPU-"):
        return Gpu(index, f"unknown-{index}", name, fault="the driver cannot identify it")
    return Gpu(
        id=index,
        uuid=uuid,
        name=name,
        memory_total_mib=_number(memory),
        memory_used_mib=_number(element.findtext("fb_memory_usage/used")),
        processes=_processes(element.findall("processes/process_info")),
        load_percent=_number(element.findtext("utilization/gpu_util")),
        bus=element.get("id"),
        fault=memory.strip() if is_lost else PROHIBITED if mode == "Prohibited" else None,
        is_exclusive=mode.startswith("Exclusive"),
    )


def _devices(gpu: Gpu, element: ElementTree.Element, listing: str) -> list[Gpu]:
    """Return the GPU or, in MIG mode, its instances."""
    if element.findtext("mig_mode/current_mig", "").strip() != "Enabled":
        return [gpu]
    own_lines = listing.partition(gpu.uuid)[2].partition("\nGPU ")[0]
    listed = re.findall(r"MIG (\S+)\s+Device\s+(\d+): \(UUID: (\S+)\)", own_lines)
    profiles_and_uuids = {number: (profile, uuid) for profile, number, uuid in listed}
    processes, instances = element.findall("processes/process_info"), []
    for device in element.findall("mig_devices/mig_device"):
        part, unit = device.findtext("gpu_instance_id"), device.findtext("compute_instance_id")
        by_position = ("", f"MIG-{gpu.uuid}/{part}/{unit}")  # how CUDA named them before driver 470
        profile, uuid = profiles_and_uuids.get(device.findtext("index"), by_position)
        on_it = [each for each in processes if each.findtext("gpu_instance_id") == part]
        instance = gpu._replace(
            uuid=uuid,
            name=f"{gpu.name} MIG {profile}".strip(),
            memory_total_mib=_number(device.findtext("fb_memory_usage/total")),
            memory_used_mib=_number(device.findtext("fb_memory_usage/used")),
            processes=_processes(on_it),
        )
        instances.append(instance)
    return instances or [gpu._replace(fault=NO_INSTANCES)]


def _processes(elements: list[ElementTree.Element]) -> list[GpuProcess]:
    return [
        GpuProcess(
            pid=_number(process.findtext("pid")) or 0,
            computes=process.findtext("type", "C").strip() != "G",
            memory_mib=_number(process.findtext("used_memory")),
            draws="G" in process.findtext("type", ""),
        )
        for process in elements
    ]


def _number(text: str | None) -> int | None:
    match = re.match(r"\s*([0-9]{1,18})(?![0-9])", text or "")
    return int(match[1]) if match else None
