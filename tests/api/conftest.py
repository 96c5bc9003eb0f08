import pytest

from tests.support import rows, runs


@pytest.fixture
def pairs(tmp_path):
    return rows.pairs(tmp_path, (0,) * 8)


@pytest.fixture
def job(checkpoint, pairs, tmp_path):
    """DPO on a tiny text model, for 2 steps an epoch."""
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", [as_text(pair) for pair in pairs])

    def make(name="run", model="qwen3", recipe="dpo", data=data, **options):
        defaults = {"global_batch_size": 4, "lr": 1e-3, "lr_warmup_iters": 0, "lr_decay_style": "constant"}
        output = {"save": tmp_path / name, "tensorboard": False} if name else {}
        return runs.config(checkpoint(model), data, recipe, **defaults | output | options)

    return make


def as_text(pair):
    return {name: pair[name] for name in ("prompt", "chosen", "rejected")}
