"""Makes the modules of the stand-in `deepspeed` from the tables in `names.py`."""

from __future__ import annotations

import importlib
import sys
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any, NoReturn

from sharded_optim.integrations.deepspeed.stand_in import PATH
from sharded_optim.integrations.deepspeed.stand_in.names import REFUSED, SERVED

_OTHERWISE = "do without it, or start this command without `sharded-optim run`"


class _Refused(type):
    """A name that can be imported, subclassed and given to `isinstance`, but not used."""

    refusal: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(cls.refusal)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(cls.refusal)
        return cls


def _refusal(name: str, advice: str = _OTHERWISE) -> str:
    return f"sharded_optim stands in for DeepSpeed here, and has no {name}: {advice}"


def _members() -> dict[str, dict[str, Any]]:
    """Returns what each module holds, by its full name. Packages above them are included."""
    modules = {f"deepspeed.{path}".rstrip("."): dict(held) for path, held in SERVED.items()}
    for advice, paths in REFUSED.items():
        for path in paths.split():
            module, _, name = f"deepspeed.{path}".rpartition(".")
            refusal = _refusal(f"deepspeed.{path}", advice)
            modules.setdefault(module, {})[name] = _Refused(name, (), {"refusal": refusal})
    for module in list(modules):
        while module := module.rpartition(".")[0]:
            modules.setdefault(module, {})
    return modules


MODULES = _members()


def _attribute(module: str, name: str) -> ModuleType:
    if f"{module}.{name}" not in MODULES:
        raise AttributeError(_refusal(f"{module}.{name}"))
    return importlib.import_module(f"{module}.{name}")


class _Importer(MetaPathFinder, Loader):
    """Every module is a package, so `from module import unknown` ends here too, with our advice."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name.partition(".")[0] != "deepspeed":
            return None
        spec = ModuleSpec(name, self, origin=str(PATH / "deepspeed.py"), is_package=True)
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name not in MODULES:
            # With the missing module's own name, `from` would replace the message.
            raise ModuleNotFoundError(_refusal(name), name="deepspeed")
        vars(module).update(MODULES[name], __getattr__=partial(_attribute, name))

    def get_code(self, name: str) -> CodeType:
        """`python -m` asks for this."""
        raise ImportError(_refusal(name, "start the ranks with the `deepspeed` command"))


def install() -> None:
    """Replaces the `deepspeed` that is being imported."""
    sys.meta_path.insert(0, _Importer())
    del sys.modules["deepspeed"]
    importlib.import_module("deepspeed")
