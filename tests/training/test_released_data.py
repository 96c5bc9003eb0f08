"""A run of an earlier release, on data that it read in another way, is told what to pass and then resumes."""

import json
import shutil

import pytest

from tests.release import scenarios, scenarios_v2
from tests.support import rows
from tests.support.ranks import on_ranks


@pytest.mark.parametrize(
    ("column", "release"),
    [
        ({"rollouts": [{"text": "red"}, {"text": "blue"}]}, scenarios_v2.V2),
        ({"weight": 0}, scenarios.V1),
        ({"weight": 0}, scenarios_v2.V2),
        ({"rollouts": [{"text": "red"}]}, scenarios.V1),
    ],
    ids=["rollouts-v2", "weight-v1", "weight-v2", "rollouts-v1"],
)
@pytest.mark.slow_after(1)
def test_a_released_draft_run_is_told_which_column_to_drop_and_follows_its_curve(column, release, tmp_path):
    folder, (name,) = scenarios_v2.copy_inputs(tmp_path / "runs"), column
    shutil.copytree(release / "draft", folder / "draft")
    # Neither release read the column, so this is a file that the run could have begun on.
    rows.write_jsonl(folder / "pairs.jsonl", [each | column for each in rows.read_jsonl(folder / "pairs.jsonl")])
    line = "train --config draft/run_config.yaml --load draft --tensor-model-parallel-size 1"
    with pytest.raises(Exception, match=f"pass --rename-columns {name}="):
        on_ranks(1, scenarios.run_in, folder, line)
    on_ranks(1, scenarios.run_in, folder, f"{line} --rename-columns {name}=")
    curve = json.loads((release / "pinned.json").read_text())["curves"]["draft"]
    scenarios.assert_same_curve(folder / "draft/metrics.jsonl", curve)
