import pytest

from tests.support import rows, runs


@pytest.fixture
def media(tmp_path):
    (tmp_path / "media").mkdir()
    return tmp_path / "media"


@pytest.fixture
def job(checkpoint, media, tmp_path):
    """Six steps of four of twelve pairs, each with an image of its own."""
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(media, [1] * 12))

    def make(name="run", model="qwen3_vl", **options):
        fixed = {"global_batch_size": 4, "train_iters": 6, "lr": 1e-3, "lr_warmup_iters": 0, "tensorboard": False}
        fixed |= {"save": tmp_path / name, "data_cache_path": tmp_path / "cache"}
        if "epochs" in options:
            del fixed["train_iters"]
        return runs.config(options.pop("pretrained_checkpoint", checkpoint(model)), data, **fixed | options)

    return make


@pytest.fixture
def saved_steps(tmp_path):
    return lambda name="run": sorted(int(path.name[5:]) for path in (tmp_path / name).glob("iter_*"))
