"""Process 1 of a job's pod, run from the job's Secret: find or unpack the agent, and become it."""

import json
import os
import sys
import zlib

if __name__ == "__main__":
    secret = os.path.dirname(os.path.abspath(sys.argv[0]))
    role, root, bundle, *arguments = sys.argv[1:]
    folder = f"{root}/agents/{bundle}"
    if os.path.exists(f"{secret}/agent"):  # otherwise the agent is on the volume
        os.makedirs(root, 0o700, exist_ok=True)
        with open(f"{secret}/agent", "rb") as packed:
            for name, text in json.loads(zlib.decompress(packed.read())).items():
                os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
                with open(f"{folder}/{name}", "w", encoding="utf-8") as file:
                    file.write(text)
    sys.path.insert(0, folder)
    from gpuferry.agent.main import roles
    from gpuferry.core.model.kubernetes import TRIGGER_ROLE

    if role == TRIGGER_ROLE:
        roles.run_trigger(root, bundle, *arguments)
    else:
        roles.run_pod(root, bundle, *arguments)
