"""Entry point of the agent's own child processes; see `commands.agent_command`."""

import os
import sys

if __name__ == "__main__":
    sys.path.insert(0, os.path.normpath(os.path.join(__file__, "..", "..", "..")))
    role, *arguments = sys.argv[1:]
    if role == "guard":
        from gpuferry.agent.guard import guard

        guard(arguments[0], arguments[1])
    elif role == "keep-warm":
        from gpuferry.agent.warm.handover import keep

        keep(*arguments)
    elif role == "allocation":
        from gpuferry.agent.slurm.allocation import occupy

        occupy(*arguments)
    elif role == "coordinate":
        from gpuferry.agent.distributed.coordinator import coordinate

        coordinate(*arguments)
    elif role == "node":
        from gpuferry.agent.slurm.nodes import be_node

        be_node(*arguments)
    elif role == "reception":
        from gpuferry.agent.kubernetes.reception import receive

        receive(*arguments)
    elif role == "executor":
        from gpuferry.agent.spark import executor

        executor.be_node(*arguments)
    elif role == "inside":
        from gpuferry.agent.slurm.inside_agent import answer

        answer(*arguments)
    elif role == "checkup":
        from gpuferry.agent.checkup import print_node_findings

        print_node_findings(*arguments)
    elif role == "query-devices":
        from gpuferry.agent.gpus.cuda import print_devices

        print_devices()
    else:
        sys.exit(f"unknown role: {role}")
