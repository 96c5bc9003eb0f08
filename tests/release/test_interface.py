"""A program written against a release keeps working: each name is still there, or has its upgrade step."""

import inspect
import json
import pkgutil

import pytest

import megatron_mpo
from megatron_mpo import recipes
from megatron_mpo.objectives.choice import KIND_OF
from tests.release.scenarios import V1, flags_of
from tests.release.scenarios_v2 import V2
from tests.support.ranks import ROOT

RELEASED = json.loads((V1 / "interface.json").read_text())
LATEST = json.loads((V2 / "interface.json").read_text())
OPTIONS = {f"{section}.{name}": value for section, each in RELEASED["options"].items() for name, value in each.items()}
REMOVED = {"--num-rollouts", "--kept-share", "--model", "--cards", "--card-gb", "--row-tokens", "--world-size"}


def test_each_removed_flag_has_its_upgrade_step():
    assert [flag for flag in REMOVED if f"`{flag}`" not in (ROOT / "CHANGELOG.md").read_text()] == []


def released_options_of(cfg):
    values = cfg.model_dump()
    return {path: values[path.partition(".")[0]][path.partition(".")[2]] for path in OPTIONS}


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_each_command_keeps_its_flags_and_their_choices(command):
    flags = flags_of(command)
    released = RELEASED["commands"][command]
    assert released.keys() - flags.keys() <= REMOVED
    assert {flag: lost for flag in released.keys() - REMOVED if (lost := set(released[flag]) - set(flags[flag]))} == {}


def test_each_option_keeps_its_section_and_default():
    assert released_options_of(megatron_mpo.Config()) == OPTIONS


def test_each_recipe_keeps_its_values_but_for_overlap():
    for name, changes in RELEASED["recipes"].items():
        found = released_options_of(getattr(recipes, name)())
        changed = {path.partition(".")[2] for path, value in (OPTIONS | changes).items() if found[path] != value}
        assert changed <= {"overlap_grad_reduce", "overlap_param_gather"}, name


def test_the_tools_and_the_losses_are_still_there():
    assert [name for name in RELEASED["tools"] if not (ROOT / "tools" / name).is_file()] == []
    assert set(RELEASED["losses"]) <= KIND_OF.keys()


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_each_public_function_keeps_its_arguments_and_adds_only_optional_ones(name):
    parameters = list(inspect.signature(pkgutil.resolve_name(f"megatron_mpo.{name}")).parameters.values())
    released = RELEASED["functions"][name]
    assert [[each.name, each.kind.name, repr(each.default)] for each in parameters[: len(released)]] == released
    assert [each.name for each in parameters[len(released) :] if each.default is each.empty] == []


def test_the_public_error_is_an_exception():
    assert issubclass(megatron_mpo.UserError, Exception)


@pytest.mark.parametrize("command", LATEST["commands"])
def test_each_command_keeps_the_flags_of_the_latest_release(command):
    assert LATEST["commands"][command].keys() - flags_of(command).keys() <= REMOVED


def test_the_options_and_recipes_of_the_latest_release_keep_their_names():
    now = megatron_mpo.Config().model_dump()
    assert [name for section, names in LATEST["options"].items() for name in names if name not in now[section]] == []
    assert [name for name in LATEST["recipes"] if not hasattr(recipes, name)] == []
