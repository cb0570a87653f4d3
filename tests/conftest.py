import os
import sys
from pathlib import Path

from hypothesis import settings

pytest_plugins = ["pytester"]

# Ranks talk on loopback, and share the cores.
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ["OMP_NUM_THREADS"] = "1"
# Without an accelerator, Triton's kernels run in its interpreter. It reads this when it is first imported.
if not any(Path("/dev", driver).exists() for driver in ("nvidiactl", "kfd", "davinci_manager")):
    os.environ["TRITON_INTERPRET"] = "1"
# For the server that ranks are forked from, which does not inherit pytest's path.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")])
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
