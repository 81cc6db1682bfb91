"""More families' tiny checkpoints. Each module here has VARIANTS, as support.tiny does.

Those in support.tiny also run on every backend and over several ranks, which takes too long for all.
"""

import importlib
import pkgutil

from support import tiny

MORE_VARIANTS = {
    name: variant
    for module in pkgutil.iter_modules(__path__)
    for name, variant in importlib.import_module(f"{__name__}.{module.name}").VARIANTS.items()
}
ALL_VARIANTS = tiny.VARIANTS | MORE_VARIANTS
