"""The properties of an example that the data statistics count."""

import enum
import re
from collections.abc import Sequence

from megatron_mpo.data.formats.turns import REASONING, is_masked, text_in
from megatron_mpo.data.preprocessor import Encoded, Preprocessor
from megatron_mpo.records import Message, Sample, completions_of


class ExampleFlags(enum.IntFlag):
    """The values are stored in the cache, so a new one goes last."""

    IMAGES = enum.auto()
    VIDEO = enum.auto()
    IDENTICAL = enum.auto()
    EMPTY = enum.auto()
    STRAY_TAG = enum.auto()
    SPECIAL_TOKEN_IN_TEXT = enum.auto()
    SEVERAL_TURNS = enum.auto()
    BRANCHED = enum.auto()  # a side is several branches, or has context tokens, and so cannot be truncated or split
    REASONING = enum.auto()
    SKIPS_REASONING = enum.auto()
    TOOLS = enum.auto()
    MASKED_TURN = enum.auto()
    GROUNDING = enum.auto()
    OWN_PIXEL_LIMITS = enum.auto()
    EMBEDDED = enum.auto()
    UNDESIRABLE = enum.auto()
    CHAT = enum.auto()  # it went through the chat template
    OWN_TIMES = enum.auto()  # a video is a file, or has its own frame rate or clip
    LABEL_0 = enum.auto()  # its label would mean bad, if the file's labels are not classes
    NO_LOGPROBS = enum.auto()
    CLASS_LABEL = enum.auto()  # its label is a whole number other than -1, 0 and 1
    IMPLIED_PROMPT = enum.auto()  # its prompt is only what its two texts begin with
    ONE_ROLLOUT = enum.auto()
    CUT_OFF = enum.auto()
    UNTOKENIZED = enum.auto()  # it is far too long, and its length is an estimate


DESCRIPTIONS = {
    ExampleFlags.IMAGES: "with images",
    ExampleFlags.VIDEO: "with video",
    ExampleFlags.IDENTICAL: "with identical responses",
    ExampleFlags.EMPTY: "with an empty response",
    ExampleFlags.STRAY_TAG: "with a tag such as <image> that is only text",
    ExampleFlags.SPECIAL_TOKEN_IN_TEXT: "with a special token in their text, which is encoded as plain text",
    ExampleFlags.SEVERAL_TURNS: "with several supervised turns",
    ExampleFlags.REASONING: "with reasoning",
    ExampleFlags.SKIPS_REASONING: "with a plain answer that teaches the model to skip its reasoning",
    ExampleFlags.TOOLS: "with tools",
    ExampleFlags.MASKED_TURN: "with an assistant turn that is not supervised",
    ExampleFlags.GROUNDING: "with box markers or other special tokens that are kept as tokens",
    ExampleFlags.OWN_PIXEL_LIMITS: "with their own pixel limits",
    ExampleFlags.EMBEDDED: "with messages or media paths written inside a text",
    ExampleFlags.UNDESIRABLE: "labelled undesirable",
    ExampleFlags.LABEL_0: "with a label of 0, which is taken for a class",
    ExampleFlags.IMPLIED_PROMPT: "whose prompt is what chosen and rejected begin with",
    ExampleFlags.ONE_ROLLOUT: "that are each one rollout",
    ExampleFlags.CUT_OFF: "that were cut off, and so get no end token",
    ExampleFlags.NO_LOGPROBS: "with rollouts that have no log-probs, which the starting weights score",
}


_TAG = re.compile(r"<\|?(image|video)(?:[ _]?(\d{1,4})|(?<=image)_pad|_placeholder)?\|?>")


def traits_of(samples: Sequence[Sample], encoded: Sequence[Encoded], preprocessor: Preprocessor) -> int:
    responses = [response for sample in samples for response in sample.responses]
    chats = [each for each in (*(sample.prompt for sample in samples), *responses) if not isinstance(each, str)]
    answers = [each for turns in chats for each in turns if each["role"] == "assistant"]
    media, example = [each for sample in samples for each in sample.media], tuple(each.sample for each in encoded)
    kinds, keys = {each.kind == "image" for each in media}, {id(each.sample): each.key for each in encoded}
    sides = [
        tuple((keys[id(sample)], sample.responses[number].tobytes()) for sample, number in side)
        for side in completions_of(example)
    ]
    is_branched = any(sample.continues for sample in example)
    text = repr([(sample.prompt, sample.responses) for sample in samples])
    traits = {
        ExampleFlags.IMAGES: True in kinds,
        ExampleFlags.VIDEO: False in kinds,
        ExampleFlags.IDENTICAL: len(sides) > 1 and len(set(sides)) == 1,
        ExampleFlags.EMPTY: any(map(_is_empty, responses)),
        ExampleFlags.STRAY_TAG: bool(preprocessor.media.options)
        and any(map(_has_stray_tag, filter(None, (*samples, samples[0].teacher)))),
        ExampleFlags.SPECIAL_TOKEN_IN_TEXT: any(map(preprocessor.contains_special_token, samples)),
        ExampleFlags.SEVERAL_TURNS: any(each.has_several_turns for each in encoded),
        ExampleFlags.BRANCHED: is_branched,
        ExampleFlags.REASONING: any(REASONING in each or "</think>" in text_in(each) for each in answers),
        ExampleFlags.SKIPS_REASONING: encoded[0].skips_reasoning and samples[0].is_desirable is not False,
        ExampleFlags.TOOLS: "tools" in samples[0].template_options or any("tool_calls" in each for each in answers),
        ExampleFlags.MASKED_TURN: any(map(is_masked, answers)),
        ExampleFlags.GROUNDING: preprocessor.chat.has_content_token(text),
        ExampleFlags.OWN_PIXEL_LIMITS: any(each.min_pixels or each.max_pixels for each in media),
        ExampleFlags.OWN_TIMES: any(each.kind == "video" or each.fps or each.clip for each in media),
        ExampleFlags.CHAT: not isinstance(samples[0].prompt, str),
        ExampleFlags.UNDESIRABLE: samples[0].is_desirable is False,
        ExampleFlags.NO_LOGPROBS: any(
            each.reward is not None and each.logprobs is None for each in samples[0].rollouts
        ),
    }
    return sum(trait for trait, applies in traits.items() if applies)


def prompt_text(sample: Sample) -> str:
    """The text of the prompt, without the assistant's turns."""
    if isinstance(sample.prompt, str):
        return sample.prompt
    return "\n".join(text_in(each) for each in sample.prompt if each["role"] != "assistant")


def _has_stray_tag(sample: Sample) -> bool:
    """Whether the prompt's text has a tag for a kind of media that it lacks, or as in <image 2>, for one too many."""
    images = sum(each.kind == "image" for each in sample.media)
    counts = {"image": images, "video": len(sample.media) - images}
    return any(counts[kind] < max(1, int(number or 1)) for kind, number in _TAG.findall(prompt_text(sample)))


def _is_empty(response: tuple[Message, ...] | str) -> bool:
    return not response if isinstance(response, str) else not any(t["content"] or "tool_calls" in t for t in response)
