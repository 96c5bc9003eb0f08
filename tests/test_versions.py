import importlib.metadata
import re
import tomllib
from types import SimpleNamespace

import pytest

from megatron_mpo import UserError
from megatron_mpo.versions import SUPPORTED, check_versions, deep_ep_fault
from tests.support.ranks import ROOT


def test_the_checked_versions_are_those_that_pip_is_given():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    required = {re.sub(r"\[.*\]", "", each) for each in (*project["dependencies"], *extras["te"], *extras["fla"])}
    assert {name + versions for name, versions in SUPPORTED.items()} <= required


def test_an_old_torch_is_refused_and_a_containers_prerelease_of_the_floor_is_not(monkeypatch):
    installed = SimpleNamespace(version="2.11.0a0+eb65b36914.nv26.2")
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [installed])
    check_versions(["torch"])
    installed.version = "2.10.0"
    with pytest.raises(UserError, match=r"has torch 2\.10\.0, and megatron_mpo needs torch>=2\.11"):
        check_versions(["torch"])


@pytest.mark.parametrize(
    ("deep_ep", "megatron", "works"), [("1.2.1", "0.16.1", True), ("2.1.0", "0.16.1", False), ("2.1.0", "0.21.0", True)]
)
def test_deep_ep_2_needs_the_megatron_that_can_import_it(deep_ep, megatron, works, monkeypatch, tmp_path):
    assert deep_ep_fault() == "it is not installed"
    (tmp_path / "deep_ep.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    versions = {"deep_ep": deep_ep, "megatron-core": megatron}
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [SimpleNamespace(version=versions[name])])
    assert (deep_ep_fault() is None) == works
