"""The checksum of a user's reward or loss changes with the code that it runs."""

import functools
import sys
import types
import uuid
import zlib

import pytest

from megatron_mpo.config.user_code import checksum_of_value, has_source_checksum, source_checksum

FILES = {
    "reward.py": "import json, torch\nfrom near_helper import scale\ndef score(text, row):\n"
    "    from near_package.rules import bonus\n    return scale + bonus\n",
    "near_helper.py": "import far_helper\nscale = far_helper.scale\n",
    "far_helper.py": "scale = 1\n",
    "near_package/__init__.py": "",
    "near_package/rules.py": "from .values import bonus\n",
    "near_package/values.py": "bonus = 1\n",
    "unrelated.py": "",
}
SCRIPT = """
import functools, re
from megatron_mpo.config.user_code import source_checksum
WEIGHTS, PATTERN, STEPS = {"a": 1, "b": {"x", "y"}}, re.compile("a+"), 100
def helper(text):
    return len([each for each in text if PATTERN.match(each)]) + 2
class Judge:
    floor = 3
    def __init__(self, gain): self.gain = gain
    def __call__(self, text, row, offset): return self.gain * helper(text) * WEIGHTS["a"] + offset
score = functools.partial(Judge(4), offset=5)
print(source_checksum("__main__:score"))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith(("near_", "far_"))]:
        del sys.modules[name]


@pytest.mark.parametrize("edited", FILES)
def test_every_file_that_the_function_imports_counts(folder, edited):
    recorded = source_checksum(name := f"{folder}/reward.py:score")
    (folder / edited).write_text(FILES[edited] + "more = 1\n")
    assert has_source_checksum(name, recorded) == (edited == "unrelated.py")


def test_running_the_function_does_not_change_its_checksum(folder):
    recorded = source_checksum(name := f"{folder}/reward.py:score")
    __import__("near_package.rules")
    assert source_checksum(name) == recorded


def test_the_number_that_an_earlier_eval_stored_still_compares(folder):
    recorded, name = zlib.crc32(FILES["reward.py"].encode()), f"{folder}/reward.py:score"
    assert has_source_checksum(name, recorded)
    (folder / "reward.py").write_text(FILES["reward.py"].replace("+", "-"))
    assert not has_source_checksum(name, recorded)


def test_a_function_of_a_script_counts_with_what_it_refers_to_and_no_more(tmp_path, monkeypatch, capsys):
    def checksum(text):
        (script := tmp_path / f"{uuid.uuid4().hex}.py").write_text(text)
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec(compile(text, script, "exec"), vars(main))
        return capsys.readouterr().out

    monkeypatch.setattr(sys, "path", [*sys.path])
    edits = [('"a": 1', '"a": 2'), ("a+", "b+"), ("+ 2", "+ 1"), ("= 3", "= 1"), ("(4)", "(1)"), ("=5", "=1")]
    assert len({checksum(SCRIPT), *(checksum(SCRIPT.replace(*edit)) for edit in edits)}) == 1 + len(edits)
    assert checksum("\n\n" + SCRIPT.replace("100", "200")) == checksum(SCRIPT)


def test_the_values_that_a_callable_has_bound_count():
    def make(gain):
        return lambda text, row, offset=0: gain * len(text) + offset

    assert checksum_of_value(make(1)) == checksum_of_value(make(1)) != checksum_of_value(make(2))
    assert len({checksum_of_value(functools.partial(make(1), offset=each)) for each in (1, 2)}) == 2
