"""Make a random model play episodes, in this package and in TRL: every turn but the last calls a tool for an image.

A random model writes no call and seldom ends a turn. So each trainer samples a turn's tokens as ever, the last of them
becomes the end token, and its parser is made to find a call.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

TURNS, TURN_TOKENS, IMAGE_SIDE = 3, 42, 448
EPISODE_TOKENS = 640  # room for the turns and the results
_seeds = itertools.count()


def look() -> list:
    """Look at something else."""
    blotches = np.random.default_rng(next(_seeds)).integers(0, 256, (24, 24, 3), np.uint8)
    return [{"type": "image", "image": Image.fromarray(blotches).resize((IMAGE_SIDE, IMAGE_SIDE))}]


def _message(context: Any, end_token: int) -> dict[str, Any]:
    """The prompt has two ended turns, the tools' and the user's, and each call adds two."""
    calls = [{"type": "function", "function": {"name": "look", "arguments": {}}}]
    is_last = list(context).count(end_token) == 2 * TURNS
    return {"role": "assistant", "content": ""} | ({} if is_last else {"tool_calls": calls})


@contextlib.contextmanager
def in_ours() -> Iterator[None]:
    from megatron_mpo.data.chat.tool_calls import CallParser
    from megatron_mpo.rollout.local import TransformersGenerator

    finish = TransformersGenerator._trajectory

    def ended(self: Any, tokens: list[int], logprobs: list[float]) -> Any:
        markers = self.preprocessor.chat.tokenizer.all_special_ids
        plain = [0 if token in markers else token for token in tokens[:-1]]
        return finish(self, [*plain, self.preprocessor.chat.end_token], logprobs)

    def parse(self: Any, *_: Any, context: list[int], **__: Any) -> dict[str, Any]:
        return _message(context, self._chat.end_token)

    with (
        mock.patch.object(TransformersGenerator, "_trajectory", ended),
        mock.patch.object(CallParser, "__call__", parse),
    ):
        yield


def in_trl() -> contextlib.AbstractContextManager[Any]:
    def parse(tokenizer: Any, _: Any, *, prefix: list[int], **__: Any) -> dict[str, Any]:
        return _message(prefix, tokenizer.eos_token_id)

    return mock.patch("trl.trainer.grpo_trainer.parse_response", parse)
