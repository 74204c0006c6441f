"""The entry point of the agent's own child processes, as `agent_command` starts them."""

import os
import sys
from importlib import import_module

_ROLES = {
    "watchdog": "main.roles:watch_over",
    "keep-warm": "run.warm.handover:keep",
    "coordinate": "distributed.coordinator.attempt:coordinate",
    "allocation": "schedulers.slurm.allocation:run_batch_script",
    "node": "schedulers.slurm.nodes:be_node",
    "inside": "schedulers.slurm.inside_agent:serve",
    # The holder pods of every release run this file by its path, with this role name.
    "reception": "schedulers.kubernetes.sync_server:receive",
    "executor": "schedulers.spark.executor:be_node",
    "checkup": "main.checkup:print_node_findings",
    "query-devices": "gpus.cuda:print_devices",
}

if __name__ == "__main__":
    sys.path.insert(0, os.path.normpath(os.path.join(__file__, "..", "..", "..")))
    role, *arguments = sys.argv[1:] or [""]
    if role not in _ROLES:
        sys.exit(f"ferry's agent has no role {role!r}; it has {', '.join(_ROLES)}")
    module, function = _ROLES[role].split(":")
    getattr(import_module(f"gpuferry.agent.{module}"), function)(*arguments)
