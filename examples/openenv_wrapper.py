"""An OpenEnv server as an environment, for `--environment examples/openenv_wrapper.py:OpenEnv`. It suits TRL too.

It needs `pip install openenv`, and the server's address in OPENENV_URL. Each running episode holds a connection, so
give the server a `max_concurrent_envs` of at least --concurrency on every rank that samples. Copy this file, and give
`act` the arguments and the description of your environment's action: they are what the model is told.
"""

import json
import os
from typing import Any

from openenv.core import GenericEnvClient


class OpenEnv:
    def __init__(self) -> None:
        self._client = GenericEnvClient(base_url=os.environ["OPENENV_URL"]).sync()
        self._reward, self._is_done = 0.0, False

    def __enter__(self) -> None:
        self._client.connect()

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def reset(self, seed: int | None = None, **_: Any) -> str:
        """An example's `seed` column, if it has one, gives all the episodes of its group the same start."""
        result = self._client.reset(**({} if seed is None else {"seed": seed}))
        self._reward, self._is_done = 0.0, result.done
        return f"\n{json.dumps(result.observation)}"

    def act(self, message: str) -> str:
        """Take one action in the environment, and see what follows.

        Args:
            message: The action.
        """
        if self._is_done:
            raise ValueError("The episode is over. Give your answer.")
        result = self._client.step({"message": message})
        self._reward, self._is_done = self._reward + (result.reward or 0.0), result.done
        return json.dumps(result.observation)

    def get_reward(self) -> float:
        """The sum over the episode's steps."""
        return self._reward
