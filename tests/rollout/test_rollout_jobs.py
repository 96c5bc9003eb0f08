"""What sample-rollouts and build-pairs do with rewards, and which outputs they refuse to continue."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from megatron_mpo.records import Trajectory
from megatron_mpo.rollout.local import TransformersGenerator
from tests.support import rows


def pairs_in(path):
    return sorted((pair["chosen"], pair["rejected"]) for pair in rows.read_jsonl(path))


def change_a_late_row(model):
    """The fingerprint of the earlier releases covered only each tensor's first row."""
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"][-1] += 1
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


def test_a_right_answer_that_was_cut_off_earns_nothing(command, tmp_path, monkeypatch):
    said = [Trajectory(text=r"\boxed{4}", truncated=truncated) for truncated in (False, True)]
    monkeypatch.setattr(TransformersGenerator, "attempt", lambda *_: [said])
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what", "answer": 4}])
    (record,) = rows.read_jsonl(command("sample-rollouts", data, "-n", 2, "--rewards", "answer", "format=0.5"))
    assert [each["reward"] for each in record["rollouts"]] == [1.5, 0]


def test_a_reward_may_use_signals_and_abstain_and_one_that_hangs_loses_no_finished_prompt(command, tmp_path):
    (reward := tmp_path / "reward.py").write_text(
        "import signal, time\n"
        "def score(text, row):\n"
        "    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))\n"
        "    time.sleep(row['seconds'])\n"
        "    return row['worth']\n"
    )
    columns = [{"worth": 2, "seconds": 0}, {"worth": None, "seconds": 0}, {"worth": 1, "seconds": 60}]
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what"} | each for each in columns])
    with pytest.raises(SystemExit, match=r"a\.jsonl:3: the reward \S+ did not return within 1 s"):
        command("sample-rollouts", data, "-n", 1, "--rewards", f"{reward}:score", "--reward-timeout", 1)
    records = rows.read_jsonl(tmp_path / "out/rollouts.jsonl")
    assert [record["rollouts"][0]["reward"] for record in records] == [2, None]


def test_rollouts_are_not_continued_with_an_edited_reward_or_other_weights(command, checkpoint, tmp_path):
    model, reward = shutil.copytree(checkpoint(), tmp_path / "model"), tmp_path / "reward.py"
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what"}])

    def sample(worth):
        reward.write_text(f"def score(text, row):\n    return {worth}\n")
        return command("sample-rollouts", data, "-n", 1, "--rewards", f"{reward}:score", model=model)

    whole = (output := sample(1)).read_bytes()
    with pytest.raises(SystemExit, match=r"was started with the code of \S+reward.py:score"):
        sample(2)
    change_a_late_row(model)
    with pytest.raises(SystemExit, match="was started with model"):
        sample(1)
    assert output.read_bytes() == whole


def test_dropping_an_unread_column_changes_no_setting_and_a_reward_still_gets_it(command, tmp_path):
    (reward := tmp_path / "reward.py").write_text("def score(text, row):\n    return row['worth']\n")
    examples, options = [{"question": "what", "worth": n} for n in (1, 2)], ("-n", 1, "--rewards", f"{reward}:score")
    command("sample-rollouts", rows.write_jsonl(tmp_path / "a.jsonl", examples[:1]), *options)
    data = rows.write_jsonl(tmp_path / "a.jsonl", examples)
    records = rows.read_jsonl(command("sample-rollouts", data, *options, "--rename-columns", "worth="))
    assert [record["rollouts"][0]["reward"] for record in records] == [1, 2]


def judged(**rewards):
    return [{"text": text, "reward": reward, "rewards": {"judge": reward}} for text, reward in rewards.items()]


def test_stored_rewards_rank_the_pairs_by_default(command, tmp_path):
    image = rows.noise_image(tmp_path / "a.png", (64, 64)).name
    records = [
        {"question": "what", "image": image, "rollouts": judged(square=0, round=1, unsure=None)},
        {"question": "which", "answer": "red", "rollouts": judged(red=-1, blue=0)},
        {"question": "where", "answer": "left", "rollouts": judged(left=None, right=None)},
    ]
    data = rows.write_jsonl(tmp_path / "a.jsonl", records)
    assert pairs_in(command("build-pairs", data)) == [("blue", "red"), ("left", "right"), ("round", "square")]
    by_truth = command("build-pairs", data, "--answer-column", "answer", output="by_truth.jsonl")
    assert pairs_in(by_truth) == [("left", "right"), ("red", "blue"), ("round", "square")]

    records[1]["rollouts"] = judged(red=1, blue=0)
    with pytest.raises(SystemExit, match="holds pairs of 1 prompts whose rollouts are not in --data-path"):
        command("build-pairs", rows.write_jsonl(data, records))
    records[1]["rollouts"].append({"text": "green"})
    with pytest.raises(SystemExit, match=r"a\.jsonl:2: a rollout has no reward"):
        command("build-pairs", rows.write_jsonl(data, records), output="again.jsonl")


def test_pairs_that_an_earlier_release_began_go_on_by_its_rule(command, tmp_path, capsys):
    records = [{"question": ask, "answer": "red", "rollouts": judged(red=0, blue=1)} for ask in ("what", "which")]
    data = rows.write_jsonl(tmp_path / "a.jsonl", records)
    first, _ = rows.read_jsonl(output := command("build-pairs", data, "--answer-column", "answer"))
    added = ("auto_prefers", "the code of answer", "prompts")
    first["pairing"] = {name: value for name, value in first["pairing"].items() if name not in added}
    rows.write_jsonl(output, [first])
    assert pairs_in(command("build-pairs", data)) == [("red", "blue")] * 2
    assert "does not read stored rewards" in capsys.readouterr().out


def test_pairs_by_dropout_follow_the_weights_and_not_their_folders_name(command, checkpoint, tmp_path):
    model, image = shutil.copytree(checkpoint(), tmp_path / "model"), rows.noise_image(tmp_path / "a.png", (64, 64))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(300))}))
    record = {"question": "what", "image": image.name, "rollouts": [{"text": "the shape is round and red"}]}
    data = rows.write_jsonl(tmp_path / "a.jsonl", [record])
    whole = command("build-pairs", data, model=model).read_bytes()
    assert command("build-pairs", data, model=shutil.copytree(model, tmp_path / "moved")).read_bytes() == whole
    change_a_late_row(model)
    with pytest.raises(SystemExit, match="was started with model"):
        command("build-pairs", data, model=model)
