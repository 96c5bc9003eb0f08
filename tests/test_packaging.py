"""A wheel that was built from the sdist, used away from the checkout."""

import graphlib
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import grimp
import pytest

from tests.support import rows
from tests.support.ranks import ROOT, run_command

EXTRAS = ("av", "torchvision", "modelopt", "matplotlib", "peft", "trl", "datasets")


def build(folder, *options):
    left_out = shutil.ignore_patterns(".*", "runs", "*.so", "*.egg-info", "build", "dist")
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=left_out)
    built = run_command([sys.executable, "-m", "build", "--no-isolation", *options, "--outdir", folder, source])
    assert built.returncode == 0, built.stdout + built.stderr


def test_the_sdist_has_the_kernels_source_and_the_recipes(tmp_path):
    build(tmp_path, "--sdist")
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {"recipes/generic.py", *(f"csrc/{each.name}" for each in (ROOT / "csrc").iterdir())} <= names


@pytest.mark.slow
def test_the_wheel_trains_with_the_cpp_kernel_and_no_extras(checkpoint, tmp_path):
    build(tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = wheel.namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"megatron_mpo"}
    assert "megatron_mpo/py.typed" in names and any(name.endswith("licenses/LICENSE") for name in names)
    assert {f"megatron_mpo/jobs/report/templates/page.{kind}" for kind in ("html", "css", "js")} <= set(names)

    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [1]))
    script = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
from megatron_mpo.cli import main
main()
print(*(sys.modules["megatron_mpo." + name].__file__ for name in ("kernels._cpu", "recipes.generic")))"""
    command = [sys.executable, "-c", script, "train", "--pretrained-checkpoint", checkpoint(), "--data-path", data]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert "head: C++" in result.stdout and result.stdout.count(str(tmp_path / "site")) == 2


def test_no_modules_import_each_other():
    graph = grimp.build_graph("megatron_mpo", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)  # a circle raises
