import pytest

from megatron_mpo.cli import main


@pytest.fixture
def command(checkpoint, tmp_path):
    """Runs a command that samples, and returns its output's path."""

    def run(name, data, *options, output="out/rollouts.jsonl", model=None):
        paths = ["--pretrained-checkpoint", model or checkpoint(), "--data-path", data, "--output", tmp_path / output]
        main([name, *map(str, [*paths, "--num-workers", 1, "--max-new-tokens", 6, *options])])
        return tmp_path / output

    return run
