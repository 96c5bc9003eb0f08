"""Convert an example in any supported format to samples. Each example's format is detected from its columns."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.config.section import RESERVED_TEMPLATE_ARGUMENTS
from megatron_mpo.data.formats import completions
from megatron_mpo.data.formats.completions import (
    CHAT_COLUMNS,
    Turns,
    check_not_begun,
    plain_texts,
    prompt_of,
    responses_of,
    split_completions,
    split_last,
    with_system,
)
from megatron_mpo.data.formats.grounding import Objects
from megatron_mpo.data.formats.rollouts import read_rollouts
from megatron_mpo.data.formats.turns import media_count, media_places, place_media, read_tools, text_in, to_turns, turn
from megatron_mpo.data.formats.unread import UNREAD
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.processor import BoxFormat, MediaProcessor
from megatron_mpo.data.media.resolver import MEDIA_OPTIONS, PIXEL_LIMITS, MediaResolver, check_count
from megatron_mpo.data.readers.columns import QUESTIONS, RESPONSE_COLUMNS, Columns, check_no_media_tag, parse_json
from megatron_mpo.records import ExampleKind, Media, Message, Sample, Trajectory

_KINDS = ("image", "video")
# transformers passes these from a template's arguments to the processor.
_PROCESSOR_ARGUMENTS = {*MEDIA_OPTIONS, "num_frames", "size", "do_resize", "do_sample_frames"} - {*PIXEL_LIMITS}


@dataclass(frozen=True)
class ExampleReader:
    """Converts an example's columns to samples that hold what the objective needs (`example_kind`)."""

    example_kind: ExampleKind
    media: MediaResolver
    template_plain_rows: bool
    system_prompt: str | None  # for the examples that have none
    template_arguments: dict[str, Any]  # an example's own override them
    loss_turns: str
    box_format: BoxFormat | None
    min_reward: float | None

    @classmethod
    def of(
        cls, example_kind: ExampleKind, resolver: MediaResolver, options: DatasetConfig, processor: MediaProcessor
    ) -> Self:
        arguments = options.chat_template_kwargs or {}
        return cls(
            example_kind,
            resolver,
            template_plain_rows=options.template_plain_rows or bool(options.system_prompt or arguments),
            system_prompt=options.system_prompt,
            template_arguments=arguments,
            loss_turns=options.loss_turns,
            box_format=processor.box_format,
            min_reward=options.min_reward if example_kind is ExampleKind.CHOSEN else None,
        )

    def __call__(self, example: Columns) -> tuple[Sample, ...]:
        """Read an example as one sample, or as two if chosen and rejected differ in prompt or media.

        A job that imitates responses gets the rollouts that reach `min_reward`, of which there may be none.
        """
        if "audios" in example:
            raise BadExample("unsupported", "the example has audio, and only text, images and video are supported")
        completions.check_one_prompt(example)
        if self.example_kind is ExampleKind.PROMPTS:
            return (self.prompt_alone(example),)
        may_have_rollouts = self.example_kind in (ExampleKind.CHOSEN, ExampleKind.RESPONSES)
        if self.example_kind.is_rollouts or (may_have_rollouts and "rollouts" in example):
            samples: tuple[Sample, ...] = self._with_rollouts(example)
        elif example.get("rollouts"):
            advice = "Make pairs of them with build-pairs, or to use its other columns, pass --rename-columns rollouts="
            raise BadExample(
                UNREAD, f"the example has rollouts, which only sft, grpo, distill and drafts read. {advice}"
            )
        else:
            _check_label(example, self.example_kind)
            samples = self._with_responses(example)
        if self.example_kind is ExampleKind.UNPAIRED:
            return (dataclasses.replace(samples[0], is_desirable=bool(example["label"]), supervise_history=False),)
        if self.example_kind is ExampleKind.RESPONSES and (teacher := self.teachers_prompt(example)):
            if samples[0].rollouts:
                return self._with_rollouts(example, teacher)
            if any(not isinstance(response, str) and len(response) > 1 for response in samples[0].responses):
                raise BadExample("unsupported", "with a teacher's own prompt, the response must be one turn")
            return (dataclasses.replace(samples[0], teacher=teacher, supervise_history=False),)
        return samples

    def teachers_prompt(self, example: Columns) -> Sample | None:
        """The prompt that the teacher sees in distillation, or None if it is the student's.

        It keeps the example's settings and media, except that `teacher_images` replaces the images.
        """
        if "teacher_prompt" not in example and "teacher_images" not in example:
            return None
        theirs = dict(example)
        if "teacher_prompt" in example:
            replaced = ("messages", "input", "history", *QUESTIONS)
            theirs = {name: value for name, value in example.items() if name not in replaced}
            is_plain = isinstance(self.prompt_alone(example).prompt, str)
            theirs["prompt"] = example["teacher_prompt"]
            if not is_plain:
                theirs["history"] = []  # a chat column, so that the teacher's prompt gets the chat template too
        if "teacher_images" in example:
            theirs["images"] = example["teacher_images"]
        return self.prompt_alone(theirs)

    def later_turns(self, example: Columns, messages: Sequence[Any]) -> tuple[tuple[Message, ...], tuple[Media, ...]]:
        """Read messages that follow the example's prompt, with the media that they hold."""
        turns = to_turns(list(messages), "a rollout's messages", role="assistant")
        if media_count(each for each in turns if each["role"] == "assistant"):
            raise BadExample("unsupported", "a response contains an image or a video, which the model cannot write")
        limits = {
            name: value
            for name, value in _template_options(example, self.template_arguments).items()
            if name in PIXEL_LIMITS
        }
        load = functools.partial(self.media.of_example(example).inline, example | limits)
        return place_media(turns, {kind: [] for kind in _KINDS}, load)

    def with_observation(self, example: Columns, prompt: Sample, parts: Any) -> Sample:
        """The prompt, and any teacher's, with what an environment's `reset` has added to its last message."""
        if not parts or isinstance(prompt.prompt, str):
            return prompt
        (added,), media = self.later_turns(example, [{"role": "user", "content": parts}])
        *earlier, last = prompt.prompt
        turns = (*earlier, last | turn(last["role"], [*last["content"], *added["content"]]))
        teacher = prompt.teacher and self.with_observation(example, prompt.teacher, parts)
        return dataclasses.replace(prompt, prompt=turns, media=prompt.media + media, teacher=teacher)

    def with_episode(self, example: Columns, prompt: Sample, rollout: Trajectory) -> Sample:
        assert rollout.episode
        prompt = self.with_observation(example, prompt, rollout.episode.observation)
        turns, media = self.later_turns(example, rollout.episode.messages)
        check_count(len(prompt.media + media))
        if self.loss_turns == "last":
            turns = tuple(_with_last_answer_alone(list(turns)))
        return dataclasses.replace(prompt, responses=(turns,), media=prompt.media + media, rollouts=(rollout,))

    def _with_rollouts(self, example: Columns, teacher: Sample | None = None) -> tuple[Sample, ...]:
        """One sample or, if any rollout is an episode and so may have media, one for each."""
        sample, least = dataclasses.replace(self.prompt_alone(example), teacher=teacher), self.min_reward
        found = read_rollouts(example, self.example_kind, needs_rewards=least is not None)
        if least is not None:
            found = [(text, each) for text, each in found if each.reward is not None and each.reward >= least]
        if self.example_kind is not ExampleKind.REWARDED:  # an example's checksum covers only what is trained on
            found = [(text, dataclasses.replace(each, reward=None)) for text, each in found]

        def of_one_turn(own: Sequence[tuple[str, Trajectory]]) -> Sample:
            responses = (text if isinstance(sample.prompt, str) else (turn("assistant", text),) for text, _ in own)
            return dataclasses.replace(sample, responses=tuple(responses), rollouts=tuple(each for _, each in own))

        if not any(each.episode for _, each in found):
            return (of_one_turn(found),)
        if isinstance(sample.prompt, str):
            raise BadExample(
                "unsupported", "an episode needs a chat, and the prompt is plain. Pass --template-plain-rows"
            )
        return tuple(
            self.with_episode(example, sample, x) if x.episode else of_one_turn([(text, x)]) for text, x in found
        )

    def _with_responses(self, example: Columns) -> tuple[Sample, ...]:
        raw_responses, count = responses_of(example), self.example_kind.completions
        if len(raw_responses) < count:
            advice = "For SFT data, use --recipe sft"
            if "label" in example:
                advice = "For examples with a label, use --recipe kto"
            raise BadExample("missing field", f"the example has no rejected response. {advice}")
        if not self.template_plain_rows and (plain := plain_texts(example, raw_responses)):
            return (_plain(plain[0], plain[1][:count]),)

        completions = split_completions(example, raw_responses)[:count]
        prompts, responses = zip(*completions, strict=True)
        lists_own_media = example.keys() & {"rejected_images", "rejected_videos"}
        has_own_media = lists_own_media or any(_has_media(example, each) for each in responses)
        if count == 2 and prompts[0] == prompts[1] and not has_own_media:
            return (self._sample(example, prompts[0], list(responses)),)
        is_chat = len(raw_responses) == 1 and ("prompt" not in example or raw_responses[0] is None)
        supervise_history = is_chat and self.loss_turns == "all"
        return tuple(
            self._sample(example, prompt, [response], prefix=prefix, supervise_history=supervise_history)
            for prompt, response, prefix in zip(prompts, responses, ("", "rejected_"), strict=False)
        )

    def prompt_alone(self, example: Columns) -> Sample:
        """Read the example's prompt as a sample with no responses."""
        if (prompt := prompt_of(example)) is None:
            if "rejected" not in example:
                raise BadExample("missing field", f"the example has no prompt. Its columns are {', '.join(example)}")
            as_pair = dataclasses.replace(self, example_kind=ExampleKind.PAIRS)(example)
            return dataclasses.replace(as_pair[0], responses=())
        is_chat = example.keys() & CHAT_COLUMNS or any(_has_turns(example.get(name)) for name in RESPONSE_COLUMNS)
        if isinstance(example.get("prompt"), str) and not is_chat and not self.template_plain_rows:
            return _plain(example["prompt"], ())
        if "messages" not in example or prompt[-1].get("prefix") is True or prompt[-1].get("partial") is True:
            check_not_begun(prompt, "Remove that turn, or if it is the answer, pass --rename-columns prompt=messages")
        prompt = split_last(prompt)[0] if prompt[-1]["role"] == "assistant" else prompt
        return self._sample(example, with_system(example, prompt), [])

    def _sample(
        self,
        example: Columns,
        prompt: Turns,
        responses: list[Turns],
        *,
        prefix: str = "",
        supervise_history: bool = False,
    ) -> Sample:
        if media_count(each for response in responses for each in response if each["role"] == "assistant"):
            raise BadExample("unsupported", "a response contains an image or a video, which the model cannot write")
        options = _template_options(example, self.template_arguments)
        example = example | {name: options.pop(name) for name in PIXEL_LIMITS if name in options}
        if self.system_prompt and prompt[0]["role"] != "system":
            prompt = [turn("system", self.system_prompt), *prompt]
        # A tool's result inside a response may hold media too.
        chat = prompt + responses[0] if len(responses) == 1 and _has_media(example, responses[0]) else prompt
        resolver, listed = self.media.of_example(example), {}
        for kind in _KINDS:
            listed[kind] = resolver.listed(example, kind, example.get(f"{prefix}{kind}s", example.get(f"{kind}s")))
            if (prefix and f"{prefix}{kind}s" not in example) or not responses:
                listed[kind] = _without_later_media(listed[kind], example, chat, kind)
        inline = sum("source" in part for each in chat for part in each["content"])
        check_count(inline + sum(map(len, listed.values())))
        turns, media = place_media(chat, listed, functools.partial(resolver.inline, example))
        prompt, responses = list(turns[: len(prompt)]), responses if chat is prompt else [list(turns[len(prompt) :])]
        check_no_media_tag(turns)
        _check_has_question(prompt)
        if "objects" in example:
            objects = Objects.read(example["objects"], media, self.box_format)
            responses = [
                objects.fill(prompt + each, uses_all=not (number or prefix))[len(prompt) :]
                for number, each in enumerate(responses)
            ]
            prompt = objects.fill(prompt, uses_all=False)
        if self.loss_turns == "last":
            responses = list(map(_with_last_answer_alone, responses))
        return Sample(tuple(prompt), tuple(map(tuple, responses)), media, options, supervise_history)


def _plain(prompt: str, responses: tuple[str, ...]) -> Sample:
    _check_has_question([turn("user", prompt)])
    return Sample(prompt, responses, (), {}, supervise_history=False)


def _check_has_question(prompt: Turns) -> None:
    asked = next((each for each in reversed(prompt) if each["role"] == "user"), None)
    if asked is None:
        raise BadExample("missing field", "the prompt has no user message")
    if not text_in(asked).strip() and not media_count([asked]):
        raise BadExample("missing field", "the prompt is empty, or its last question is")


def _check_label(example: Columns, example_kind: ExampleKind) -> None:
    if example_kind is ExampleKind.UNPAIRED and "label" not in example:
        detail = "the example needs one response, and a label of true or false. For pairs, use --recipe dpo"
        raise BadExample("missing field", detail)
    # Only in TRL's unpaired format is 0 surely false. Elsewhere it may be a class: see `FAULTS` in `cache/catalog.py`.
    label = example.get("label")
    if example_kind is not ExampleKind.UNPAIRED and (label is False or (label == 0 and "completion" in example)):
        advice = "Use --recipe kto, remove such examples, or train on them anyway with --rename-columns label="
        detail = "the example's label is false, which in KTO data marks an undesirable completion"
        raise BadExample("unsupported", f"{detail}. {advice}")


def _has_media(example: Columns, response: Turns) -> bool:
    has_tag = any(f"{kind}s" in example and media_places(response, kind) for kind in _KINDS)
    return has_tag or media_count(response) > 0


def _without_later_media(media: list[Any], example: Columns, chat: Turns, kind: str) -> list[Any]:
    """`media` without those that only the tool results of the chosen response hold."""
    places = media_places(chat, kind)
    if places < len(media) and example.keys() & {"chosen", "rejected_response", "rejected_messages"}:
        prompt, chosen = split_completions(example, responses_of(example))[0]
        later = media_places(chosen, kind)
        if later and places == media_places(prompt, kind) == len(media) - later:
            return media[:places]
    return media


def _with_last_answer_alone(response: Turns) -> Turns:
    answers = [number for number, each in enumerate(response) if each["role"] == "assistant"]
    return [each | {"weight": 0} if number in answers[:-1] else each for number, each in enumerate(response)]


def _has_turns(raw: Any) -> bool:
    """Whether a response is made of chat messages. A list of strings is not: it is several correct answers."""
    return isinstance(raw, dict) or (isinstance(raw, list) and any(isinstance(each, dict) for each in raw))


def _template_options(example: Columns, defaults: dict[str, Any]) -> dict[str, Any]:
    options = example.get("chat_template_kwargs") or {}
    options = parse_json(options, "chat_template_kwargs") if isinstance(options, str) else options
    if not isinstance(options, dict):
        raise BadExample("wrong type", "chat_template_kwargs must be an object")
    options = defaults | {name: value for name, value in options.items() if value is not None}
    if reserved := options.keys() & RESERVED_TEMPLATE_ARGUMENTS:
        raise BadExample("unsupported", f"chat_template_kwargs may not set {min(reserved)}. Remove that key")
    unread = [name for name in options if name in _PROCESSOR_ARGUMENTS or name.endswith("_kwargs")]
    if unread and example.keys() & {"images", "videos", "messages"}:
        advice = "An example can set only its own min_pixels and max_pixels"
        raise BadExample("unsupported", f"chat_template_kwargs has the processor's {unread[0]}. {advice}")
    in_arguments = options.pop("tools", None)
    tools = read_tools(example.get("tools") or in_arguments)
    return {**options, "tools": tools} if tools else options
