"""Files and pickles. Both hold versioned records, which name nothing private."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Format0Finder(MetaPathFinder, Loader):
    """Supplies the modules that pickles of format 0 name. Python asks it only if no file does."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if not name.startswith("jaxmap._"):
            return None
        from jaxmap._storage.format0 import MODULES

        is_old = name.removeprefix("jaxmap.") in MODULES
        return ModuleSpec(name, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        from jaxmap._storage.format0 import MODULES

        vars(module).update(MODULES[module.__name__.removeprefix("jaxmap.")])


sys.meta_path.append(_Format0Finder())
