"""We accept the versions of other libraries that the extras ask for, and refuse the rest."""

import importlib
import importlib.metadata
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

import sharded_optim as so
from sharded_optim import versions
from sharded_optim.cli.main import main
from tests.integrations.frameworks import with_adapters

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(name=version)` changes what seems to be installed."""
    real, given = importlib.metadata.version, {}
    monkeypatch.setattr(importlib.metadata, "version", lambda name: given.get(name) or real(name))
    return given.update


@pytest.mark.parametrize("name", versions.LIBRARIES)
def test_every_extra_asks_for_the_versions_that_are_checked(name):
    asked = {
        extra: requirement.specifier
        for extra, lines in PROJECT["optional-dependencies"].items()
        for requirement in map(Requirement, lines)
        if requirement.name == name
    }
    supported = versions.LIBRARIES[name]
    assert supported.extra in asked and set(asked.values()) == {SpecifierSet(supported.versions)}


@pytest.mark.parametrize(
    ("name", "version", "is_supported"),
    [
        ("accelerate", "1.11.0", True),
        ("accelerate", "1.9.0", False),
        ("transformers", "5.8.0.dev0", True),
        ("deepspeed", "0.20.1+f00d", True),
        ("deepspeed", "0.21.0rc1", False),
    ],
)
def test_versions_are_compared_as_releases(name, version, is_supported, pretend):
    pretend({name: version})
    assert (versions.objection_to(name) is None) == is_supported


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("transformers", "transformers"),
        ("transformers", "accelerate"),
        ("accelerate", "accelerate"),
        ("trl", "trl"),
        ("lightning", "lightning"),
    ],
)
def test_a_front_end_refuses_an_old_or_missing_library(module, name, pretend, monkeypatch):
    module = f"sharded_optim.integrations.{module}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    pretend({name: "0.1"})
    with pytest.raises(ImportError, match=rf"{name} 0\.1 is installed.* '{name}>="):
        importlib.import_module(module)
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"needs {name}, which is not installed"):
        importlib.import_module(module)


def test_deepspeeds_engine_is_checked(pretend):
    from sharded_optim.integrations.deepspeed import initialize

    pretend(deepspeed="0.19.0")
    with pytest.raises(ImportError, match=r"deepspeed 0\.19\.0 is installed"):
        initialize(model=torch.nn.Linear(2, 2), config={})


def test_peft_is_checked_only_for_a_model_that_uses_it(pretend, tmp_path):
    adapted, config = with_adapters(), {"train_batch_size": 1}
    pretend(peft="0.17.1")
    with pytest.raises(ImportError, match=r"peft 0\.17\.1 is installed"):
        so.initialize(model=adapted, config=config, weights=tmp_path)
    with pytest.raises(FileNotFoundError, match="has no weights"):
        so.initialize(model=adapted.unload(), config=config, weights=tmp_path)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train", "transformers"),
        ("train --data a.txt", "datasets"),
        ("train --lora-rank 2", "peft"),
        ("plan --model tiny --gpus 1 --gpu-memory 8", "transformers"),
        ("plan --model tiny --gpus 1 --gpu-memory 8 --lora-rank 2", "peft"),
    ],
)
def test_a_command_refuses_an_old_library(command, name, pretend, capsys):
    pretend({name: "0.1"})
    assert main(command.split()) == 2
    assert f"{name} 0.1 is installed" in capsys.readouterr().err
