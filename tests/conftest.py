import collections
import functools
import os
import sys

import pytest

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or looking for a GPU would spoil the process that ranks fork from
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"


QUICK_FILES = (
    "tests/data/test_containers.py",
    "tests/data/test_formats.py",
    "tests/data/test_packing.py",
    "tests/data/test_tiles.py",
    "tests/objectives/test_preference.py",
    "tests/release/test_interface.py",
)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests marked `anywhere` and `gpu`, on the GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "anywhere: runs on the CPU, and with --gpu on the GPU")
    config.addinivalue_line("markers", "quick: part of `make test-quick`")
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-full`")
    config.addinivalue_line("markers", "slow_after(count): every case of the test but the first `count` is slow")
    config.addinivalue_line("markers", "versions: repeated by `make test-newest` on the newest megatron-core")
    config.addinivalue_line("markers", "gpu: runs only with --gpu")
    if not config.getoption("--gpu"):
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Megatron's router uses Transformer Engine's product if it is installed


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    cases_so_far = collections.Counter()
    for item in items:
        if smoke := item.get_closest_marker("slow_after"):
            cases_so_far[item.function] += 1
            if cases_so_far[item.function] > smoke.args[0]:
                item.add_marker("slow")
        if item.nodeid.startswith(("tests/compat/", "tests/release/")):
            item.add_marker("versions")
        if item.nodeid.startswith(QUICK_FILES):
            item.add_marker("quick")

    def is_wanted(item):
        if config.getoption("--gpu"):
            return item.get_closest_marker("gpu") or item.get_closest_marker("anywhere")
        return not item.get_closest_marker("gpu")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session")
def device(request):
    return "cuda" if request.config.getoption("--gpu") else "cpu"


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    from huggingface_hub import constants

    os.environ.setdefault("HF_HOME", constants.HF_HOME)  # models stay where they were downloaded
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Makes each tiny checkpoint once. Tests must not change them."""
    from tests.support import models, other_models

    @functools.cache
    def make(name="qwen3_vl", **options):
        return (other_models if name in other_models.FAMILIES else models).save(
            tmp_path_factory.mktemp(name), name, **options
        )

    return make


@pytest.fixture(scope="session")
def templated(checkpoint, tmp_path_factory):
    """Makes the tiny Qwen3-VL once under each chat template."""
    from tests.support import models

    @functools.cache
    def make(template="qwen3_vl", **options):
        return models.with_template(checkpoint(**options), tmp_path_factory.mktemp(template) / "model", template)

    return make
