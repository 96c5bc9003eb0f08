import multiprocessing
import os

import pytest
import torch

from tests.support import rows


def adopt(environment):
    os.environ.update(environment)
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def alone():
    """Calls a function in one process that all the tests share, since its first job takes far longer than the rest."""
    with multiprocessing.get_context("forkserver").Pool(1, adopt, [dict(os.environ)]) as pool:
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(timeout=120)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two sources. The second has two pairs of one prompt."""
    folder = tmp_path_factory.mktemp("pairs")
    charts, maps = rows.pairs(folder, (1, 0, 2)), rows.pairs(folder, (0, 1), seed=1)
    maps.append(maps[1] | {"rejected": [rows.assistant("the left is blue")]})
    return [rows.write_jsonl(folder / "charts.jsonl", charts), rows.write_jsonl(folder / "maps.jsonl", maps)]
