"""Show the size of the cache of tokenized examples and reference log-probs, and prune it.

What a running job uses is never removed. Whatever is removed is computed again when it is next needed.
"""

from collections.abc import Sequence

from megatron_mpo.cli.options import Parser, bounded
from megatron_mpo.config.ignored import OptionContext, reject_or_reset_ignored
from megatron_mpo.console import Console
from megatron_mpo.errors import UserError
from megatron_mpo.files import cache_root
from megatron_mpo.jobs import cache


def run(arguments: Sequence[str]) -> None:
    parser, amount = Parser("cache", __doc__), bounded(float, 0)
    add = parser.add_argument
    add("--data-cache-path", metavar="DIR", help="The cache's folder. (default: ~/.cache/megatron_mpo)")
    add("--prune", action="store_true", help="Remove what the two limits exclude, or with neither, everything.")
    add("--older-than-days", type=amount, metavar="X", help="Prune what has not been used for this many days.")
    add("--max-gb", type=amount, metavar="X", help="Prune the least recently used entries down to this size.")
    parsed = parser.parse(arguments)
    reject_or_reset_ignored(OptionContext("cache", arguments=vars(parsed)))
    root = cache_root(parsed.data_cache_path)
    if parsed.data_cache_path and not root.is_dir():
        raise UserError(f"--data-cache-path {parsed.data_cache_path} is not a folder.")
    pruned = cache.prune(root, older_than_days=parsed.older_than_days, max_gb=parsed.max_gb) if parsed.prune else {}
    Console(shown=True).facts(cache.describe(root) | pruned)
