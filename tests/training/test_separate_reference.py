"""A reference other than the starting weights."""

import json
import shutil

import pytest

from megatron_mpo import UserError, train
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks
from tests.training.test_reference_cache import scored

METRICS = ("loss", "rewards/chosen", "rewards/rejected")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    return rows.write_jsonl(folder / "pairs.jsonl", rows.pairs(folder, (1, 0, 2, 1)))


@pytest.fixture(scope="module")
def expected(checkpoint, data):
    """transformers' metrics and gradients. The two models differ in every tensor, those of the vision encoder too."""
    policy, reference = oracle.load_model(checkpoint(drift=0.1)), oracle.load_model(checkpoint())
    values = oracle.mpo(policy, reference, oracle.load_processor(checkpoint()), rows.read_jsonl(data))
    values["rewards/margins"] = values["rewards/chosen"] - values["rewards/rejected"]
    assert abs(values["rewards/margins"]) > 0.01
    return values, oracle.gradients(policy)


@pytest.fixture
def job(checkpoint, data, tmp_path):
    fixed = {"reference_checkpoint": checkpoint(), "data_cache_path": tmp_path / "cache", "tensorboard": False}
    return lambda **options: runs.gradient_config(checkpoint(drift=0.1), data, 4, **fixed | options)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"tp": 2}),
        (2, {"pp": 2, "reference": "cache"}),
        (1, {"freeze_vision_model": True, "freeze_vision_projection": True}),
        (1, {"lora_rank": 2, "freeze_vision_model": True}),
    ],
    ids=str,
)
def test_the_first_margins_and_gradients_are_those_of_transformers(ranks, options, job, expected):
    results = on_ranks(ranks, runs.one_step, job(**options), None)
    values, gradients = expected
    gaps = [abs(results[0][0][name] - values[name]) for name in (*METRICS, "rewards/margins")]
    print(f"the metrics differ by {max(gaps):.1e}")
    assert max(gaps) < 1e-5
    if "lora_rank" not in options:
        trained = {name: each for name, each in gradients.items() if ranks > 1 or ".visual." not in name}
        errors = runs.relative_errors(runs.assemble(results, trained), trained)
        print(f"the gradients differ by {max(errors.values()):.1e}")
        assert max(errors.values()) < 1e-4


def test_cached_scores_belong_to_the_references_weights(job, checkpoint, expected, tmp_path):
    adapter = {"lora_rank": 2, "lr": 0.0}
    assert scored(job(reference="cache", pretrained_checkpoint=checkpoint(), reference_checkpoint=None, **adapter)) == 4
    assert scored(job(reference="cache", export_adapter=tmp_path / "adapter", **adapter)) == 0
    assert scored(job(reference="cache", lora_adapter=tmp_path / "adapter", save=tmp_path / "run")) == 0
    assert runs.steps_of(tmp_path / "run")[0]["loss"] == pytest.approx(expected[0]["loss"], abs=1e-5)
    assert scored(job(reference="cache", reference_checkpoint=checkpoint(drift=0.2))) == 4


def test_a_run_resumes_with_its_reference_and_no_other(job, checkpoint, tmp_path):
    def run(name, **options):
        return job(train_iters=2, lr=1e-3, lr_warmup_iters=0, save=tmp_path / name, load=tmp_path / name, **options)

    on_ranks(1, train, run("run", save_interval=1))
    for other, message in ((checkpoint(drift=0.2), "other weights"), (None, "trained with --reference-checkpoint")):
        with pytest.raises(UserError, match=message):
            runs.open_and_close(run("run", reference_checkpoint=other))
    shutil.copytree(tmp_path / "run/iter_0000001", tmp_path / "resumed/iter_0000001")
    on_ranks(1, train, run("resumed"))
    resumed, unbroken = (runs.steps_of(tmp_path / name)[-1] for name in ("resumed", "run"))
    assert [resumed[name] for name in ("step", *METRICS)] == [unbroken[name] for name in ("step", *METRICS)]


def test_a_reference_must_be_the_same_kind_of_model(job, checkpoint, tmp_path):
    with pytest.raises(UserError, match=r"--reference-checkpoint .* another architecture .* in: tied"):
        runs.open_and_close(job(reference_checkpoint=checkpoint("qwen3_vl-tied")))
    with pytest.raises(UserError, match="another vocabulary"):
        runs.open_and_close(job(reference_checkpoint=models.with_template(checkpoint(), tmp_path / "a", "qwen3_vl")))

    config = json.loads((path := shutil.copytree(checkpoint(), tmp_path / "b") / "config.json").read_text())
    config["text_config"]["pad_token_id"] = 7  # trainers set it, and it changes no log-prob
    path.write_text(json.dumps(config))
    assert runs.open_and_close(job(reference_checkpoint=path.parent)).weights.reference.store.path == path.parent
