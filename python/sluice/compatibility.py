"""Makes `import vllm` give sluice, for scripts and libraries that cannot be changed."""

import sys

# The release whose API is followed. Libraries compare it with the oldest that they support.
VLLM_VERSION = "0.36.0"


def install_as_vllm() -> None:
    """From now on, in this process, `vllm` and its modules are sluice's. Nothing on disk changes."""
    from ._vllm_finder import VllmFinder

    if any(isinstance(finder, VllmFinder) for finder in sys.meta_path):
        return
    if "vllm" in sys.modules:
        raise RuntimeError("vllm has been imported already: call install_as_vllm() before that")
    sys.meta_path.insert(0, VllmFinder())
