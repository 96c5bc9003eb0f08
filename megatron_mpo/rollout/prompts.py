"""The user's examples as prompts to sample from, each with its columns as the file had them."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.cache.catalog import Catalog, SkippedExample
from megatron_mpo.data.cache.indexer import renames_of
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.chat.transcript import Transcript, encode
from megatron_mpo.data.dataset import PROBLEMS_SHOWN, Selection, bad_examples_error, skips_too_many
from megatron_mpo.data.formats.reader import ExampleReader
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.processor import prompt_tokens
from megatron_mpo.data.readers.columns import COLUMNS, Columns, from_cell, to_columns, unpack
from megatron_mpo.data.readers.containers import column_name
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.records import EncodedSample, ExampleKind, Sample, Trajectory
from megatron_mpo.rollout.rewards.inputs import ground_truth
from megatron_mpo.rollout.rewards.weighted import Rewards
from megatron_mpo.rollout.sampler import Request
from megatron_mpo.rollout.timeline import Timeline
from megatron_mpo.rollout.tools import Schema, Toolbox


@dataclass(frozen=True)
class RolloutPrompt:
    index: int  # in the catalog
    origin: str  # its file and line
    original: dict[str, Any]  # its columns as the file has them, in JSON's types
    for_rewards: dict[str, Any]  # `original`, with each renamed column also under its new name
    columns: Columns  # the columns that the formats read, under their standard names
    reader: ExampleReader
    encoded: EncodedSample  # with no responses
    opening: str  # a <think> that it ends with, if any
    digest: str  # of its columns
    repeat: int = 1  # which of the examples with that digest it is
    tools: list[Schema] = dataclasses.field(default_factory=list)  # that the job has added to it
    has_teacher: bool = False  # whether `sample` and `encoded` have any prompt of the teacher's own

    @property
    def key(self) -> str:
        """Identifies the example wherever its file is. Each duplicate of it has its own key."""
        return f"{self.digest}-{self.repeat}"

    @functools.cached_property
    def sample(self) -> Sample:
        teacher = self.teachers_sample if self.has_teacher else None
        return dataclasses.replace(self._with_tools(self.reader.prompt_alone(self.columns)), teacher=teacher)

    @property
    def teachers_sample(self) -> Sample | None:
        theirs = self.reader.teachers_prompt(self.columns)
        return theirs and self._with_tools(theirs)

    def _with_tools(self, sample: Sample) -> Sample:
        options = sample.template_options | ({"tools": self.tools} if self.tools else {})
        return dataclasses.replace(sample, template_options=options)

    def truth(self, column: str) -> Any:
        """Its ground truth, or None if it has none."""
        try:
            return ground_truth(self.for_rewards, column)
        except ValueError as error:
            raise UserError(f"{self.origin}: the column {column} is not JSON: {error}") from None

    def seed(self, base: int) -> int:
        """A seed for this prompt's responses. It depends neither on other prompts nor on the position in the file."""
        return seed_of(base, self.key, ())

    def request(self, count: int, seed: int, step: int = 0) -> "PromptRequest":
        return PromptRequest(self.sample, self.encoded, count, seed, prompt=self, step=step)


@dataclass(frozen=True, kw_only=True)
class PromptRequest(Request):
    prompt: RolloutPrompt
    step: int  # the optimizer steps that the weights have taken


def seed_of(*place: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=4).digest()) // 2


def read_prompt(catalog: Catalog, index: int, options: DatasetConfig, preprocessor: Preprocessor) -> RolloutPrompt:
    """The prompt of a usable example, from a cache that keeps the originals. That also holds any remote media."""
    renames, stored = renames_of(options), catalog.original(index)

    def renamed(name: str) -> str:
        return renames.get(column_name(name), column_name(name))

    original = json.loads(stored.text)
    if stored.is_cells:  # parse the table cells that hold JSON text
        original |= {name: from_cell(renamed(name), original[name]) for name in original if renamed(name) in COLUMNS}
    standard = {renamed(name): value for name, value in original.items()}
    digest = hashlib.blake2b(json.dumps(original, sort_keys=True).encode(), digest_size=12).hexdigest()
    resolver = dataclasses.replace(catalog.resolver_of(index), downloads=stored.downloads)
    columns = unpack(to_columns(stored.content, renames))
    reader = ExampleReader.of(ExampleKind.PROMPTS, resolver, options, preprocessor.media)
    if (encoded := catalog.load(index)[0]).responses:
        encoded = preprocessor(reader.prompt_alone(columns))
    # An example that is copied to another file keeps its source's cap. A video takes none.
    if resolver.max_pixels and {each.kind for each in encoded.media} == {"image"}:
        original["max_pixels"] = original.get("max_pixels") or resolver.max_pixels
    return RolloutPrompt(
        index=index,
        origin=catalog.where(index),
        original=original,
        for_rewards=standard | original | {name: standard[name] for name in renames.values() if name in standard},
        columns=columns,
        reader=reader,
        encoded=encoded,
        opening=preprocessor.open_thought(encoded),
        digest=digest,
    )


Verdicts = Mapping[int, SkippedExample | None]
"""For each prompt that was checked, by its index in the catalog, what is wrong with it."""


@dataclass(frozen=True)
class Prompts:
    """The prompts of a job that generates, and the rewards for their responses."""

    catalog: Catalog
    options: DatasetConfig
    preprocessor: Preprocessor
    rewards: Rewards
    has_teacher: bool = False  # whether a teacher scores the responses as they are trained on
    toolbox: Toolbox | None = None  # if the responses are episodes
    longest: float = math.inf  # the most tokens of a prompt that leave its responses room in a micro-batch
    steps: int = 0  # the length of the run, if it is one
    timeline: Timeline = dataclasses.field(default_factory=Timeline)

    def close(self) -> None:
        self.rewards.close()
        if self.toolbox:
            self.toolbox.close()

    def read(self, index: int) -> RolloutPrompt:
        """The prompt of the catalog's example `index`. Reading may open its media."""
        return self.completed(read_prompt(self.catalog, index, self.options, self.preprocessor))

    def completed(self, prompt: RolloutPrompt) -> RolloutPrompt:
        """The prompt with the job's tools, and with any that the teacher has."""
        has_teacher = self.has_teacher and prompt.teachers_sample is not None
        if not (has_teacher or self.toolbox):
            return prompt
        own = prompt.sample.template_options.get("tools", [])
        tools = self.toolbox.schemas(prompt.for_rewards, own) if self.toolbox else []
        prompt = dataclasses.replace(prompt, tools=[] if own else tools, has_teacher=has_teacher)
        encoded = self.transcript(prompt, None).context if self.toolbox else self.preprocessor(prompt.sample)
        return dataclasses.replace(prompt, encoded=encoded)

    def to_sample(self, index: int) -> RolloutPrompt:
        """Like `read`, but refuse a prompt whose responses could not be rewarded."""
        prompt = self.read(index)
        self.rewards.check(prompt.for_rewards, prompt.sample)
        return prompt

    def transcript(self, prompt: RolloutPrompt, observation: Any) -> Transcript:
        """The start of an episode. The check of the data has measured the prompt without its tools and observation."""
        transcript = Transcript.of(
            self.preprocessor, prompt.reader.with_observation(prompt.columns, prompt.sample, observation)
        )
        if (tokens := prompt_tokens(transcript.context, self.preprocessor.media)) > self.longest:
            detail = f"with its tools and observation the prompt has {tokens} tokens, and only {self.longest} fit"
            raise BadExample("too long", f"{detail} in --seq-length {self.options.seq_length} beside --max-new-tokens")
        return transcript

    def encoded_again(self, prompt: RolloutPrompt, trajectory: Trajectory) -> Trajectory:
        """A trajectory from a checkpoint, with the sequences of its episode if it is one."""
        if not trajectory.episode:
            return trajectory
        sample = prompt.reader.with_episode(prompt.columns, prompt.sample, trajectory)
        sequences = tuple(each.sample for each in encode(self.preprocessor, sample))
        return dataclasses.replace(trajectory, episode=dataclasses.replace(trajectory.episode, sequences=sequences))

    def check(self, indices: Iterable[int]) -> Verdicts:
        """Find now what would only show later, such as a ground truth that cannot be used."""
        verdicts: dict[int, SkippedExample | None] = {}
        for index in indices if self.rewards.checks_examples or self.has_teacher or self.toolbox else ():
            verdicts[index] = None
            try:
                self.to_sample(index)
            except BadExample as fault:
                (verdicts[index],) = self.skip([(index, fault)])
        return verdicts

    def check_on_ranks(self, indices: np.ndarray, world: World) -> None:
        with world.sync_errors("Loading the reward model"):
            self.rewards.load()
        with world.sync_errors("Checking the prompts"):
            own = self.check(indices[world.rank :: world.size].tolist())
        announce_skipped(world.all_gather(own), self.options, world.console.say)

    def skip(self, faults: Iterable[tuple[int, BadExample]]) -> list[SkippedExample]:
        """Apply --on-bad-row to the faults of some examples, each with its index in the catalog."""
        skipped = [self.catalog.problem(index, fault) for index, fault in faults]
        if skipped and self.options.on_bad_row == "error":
            raise bad_examples_error(skipped[:PROBLEMS_SHOWN], len(skipped))
        return skipped


def sampled_indices(data: Selection, *, is_online: bool) -> np.ndarray:
    """The examples whose prompts a run samples from."""
    trained = data.train.usable(data.train.indices) if is_online else data.train.indices[:0]
    return np.union1d(trained, data.valid.indices)


def announce_skipped(shares: Iterable[Verdicts], options: DatasetConfig, say: Callable[[str], None]) -> None:
    """Say which prompts will be skipped, or refuse them if they are more than --max-skipped-fraction allows."""
    verdicts = sorted(each for share in shares for each in share.items())
    if not (problems := [problem for _, problem in verdicts if problem]):
        return
    count, total = len(problems), len(verdicts)
    if count == total or skips_too_many(count, count / total, options):
        advice = "" if count == total else ", or to go on without them, raise --max-skipped-fraction"
        raise UserError(
            f"{count:,} of {total:,} prompts would be skipped. The first is {problems[0]}. Fix them{advice}."
        )
    say(f"{count:,} of {total:,} prompts are bad, and will be skipped, such as:")
    for problem in problems[:PROBLEMS_SHOWN]:
        say(f"  {problem}.")
