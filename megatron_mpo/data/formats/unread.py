"""Refuse a column or field that no format reads, if it looks like part of the example, and say what to do.

Data sets carry notes of all kinds: ids, scores, sources, and what a reward reads. So a name alone is seldom enough,
and a value that would change nothing, such as a weight of 1, passes.
"""

import ast
import base64
import re
import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.columns import PROMPT_COLUMNS, QUESTIONS, Columns, column_with, media_column

UNREAD = "unread column"
MEDIA, BAD_LABEL = "media", "a label that marks the example as bad"
OPTIONS, CONTEXT, QUESTION = (f"{what} that the prompt lacks" for what in ("options", "context", "a question"))

_MEDIA_WORD = r"(?:image|img|picture|pic|photo|screenshot|frame|video|audio|media|modal)"
_MEDIA_NAME = re.compile(rf"{_MEDIA_WORD}s?(?:_?\d+|_?(?:path|url|uri|file|bytes|base64|b64)s?)|img|picture|photo")
_MEDIA_FILE = re.compile(
    r"""(?i)\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif|ppm|mp4|mkv|mov|avi|webm|wav|mp3|flac|ogg)(?:\?\S*)?["'\]]*\Z"""
)
# How PNG, JPEG, GIF, RIFF, TIFF and MP4 files begin, in base64.
_MEDIA_CONTENT = re.compile(
    r"data:(?:image|video|audio)/|(?:data:[^,]*,)?(?:iVBORw0KGg|/9j/|R0lGOD|UklGR|SUkq|AAAA..Z0eX)"
)
_NO_INPUT = re.compile(r"(?:^|_)(?:gt|truth|target|answer|solution|expected|mask|label)s?(?:_|$)|^(?:u*id|source)$")
_ORIGIN = re.compile(r"(?:path|url|uri|link|name|_id|file|source|src)s?$|^(?:orig|raw_)")
_OTHER_MEDIA = re.compile(rf"{_MEDIA_WORD}s?_?\d|reject|neg|chosen|teacher|audio")
_QUALIFIER = re.compile(rf"([a-z\d]+)_{_MEDIA_WORD}")
_PLACE = re.compile(r"orig\w*|raw|source|src|local|remote|full|abs(?:olute)?|rel(?:ative)?|web|hf|s3|coco|flickr|wiki")

_WEIGHED = r"(?:(?:chosen|rejected|response|sample|example|instance|pair|turn|token|train|training|loss)_)*"
_WEIGHT = re.compile(rf"{_WEIGHED}(?:weights?|loss_scale)")
_MASK = re.compile(r"(?:\w+_)?(?:loss|response|completion|assistant|action|label|train|token|env|tool)_masks?|masks?")
_TRAINS = re.compile(r"loss|train|training|trainable|train_on(?:_\w+)?")
_VERDICT = re.compile(
    r"labels|(?:is_)?(?:desirable|preferred)|is_(?:correct|good|chosen|accepted)|thumbs_up|kto_(?:tag|label)"
)
_BAD = {"0", "0.0", "-1", "-1.0", "false", "bad", "rejected", "undesirable", "incorrect", "wrong"}

_OPTIONS = re.compile(r"options|choices|answer_choices|(?:option|choice)_?[a-j\d]|op[a-e]")
_ABOUT_A_TEXT = frozenset({"key", "label", "id", "title", "role", "from", "type"})
_LETTERS = frozenset("abcdefghij")  # MMBench has a column for each option
_OPTION_LABEL = re.compile(r"\A\s*\(?[A-Za-z\d][.):]\s+")
_QUESTION = re.compile(r"question|prompt|problem|query|instruction|task")
_BEGUN_TURN = ("prefill", "response_prefix", "assistant_prefix", "continue_final_message")
_SAYS_CUT_OFF: dict[str, tuple[Any, ...]] = dict.fromkeys(("truncated", "is_truncated"), (True,))
_SAYS_CUT_OFF |= dict.fromkeys(("stop_reason", "status"), ("length", "max_tokens", "truncated", "aborted"))
_TURN_CONTENT = re.compile(r"messages|conversations?|turns|trajectory|tool_\w+s|reasoning(?:_content)?|thinking")


_COPY = re.compile(r"decoded|bytes|base64|b64")  # as MathVista's `decoded_image` is of its `image`
_BARE_BASE64 = re.compile(r"[A-Za-z\d+/=\s]{256,}|iVBORw0KGg.*")


def suspect_columns(
    unread: Mapping[str, Any],
    *,
    prompt: str,
    media: Collection[str],
    is_implied: bool,
    has_responses: bool,
    has_labels: bool,
) -> dict[str, str]:
    """What each of the `unread` columns holds, if it looks like part of the example, which has those kinds of `media`.

    `prompt` is all of its prompt's text, which `is_implied` if it is only what the responses begin with. A mask counts
    if the job reads its responses, and a label if those are not rollouts, beside which it would be the ground truth.
    """

    def content(name: str, value: Any) -> str | None:
        if holds_media(name, value, beside=media):
            return MEDIA
        if is_weight(name, value) and (has_responses or name != "weights"):  # a puzzle's, or a rubric's
            return "a weight"
        if has_responses and is_mask(name, value):
            return "a loss mask"
        may_be_class = name == "label" and class_number(value) is not None  # see `FAULTS`
        if has_labels and not may_be_class and is_bad_label(name, value):
            return BAD_LABEL
        if name in _BEGUN_TURN and _parsed(value):
            return "the start of the response"
        if _OPTIONS.fullmatch(name) or (name in _LETTERS and unread.keys() >= {"a", "b", "c", "d"}):
            return OPTIONS if _lacks(prompt, value) else None
        if name in ("context", "passage"):
            return CONTEXT if _lacks(prompt, value) else None
        return QUESTION if is_implied and _QUESTION.search(name) and _lacks(prompt, value) else None

    return {name: what for name, value in unread.items() if not _is_blank(value) and (what := content(name, value))}


def check_rollout(fields: Mapping[str, Any], *, is_imitated: bool, is_cut_off: bool) -> None:
    """Refuse a rollout that is more than one turn of text to train whole, or that `is_imitated` though bad."""
    tokens = len(ids) if isinstance(ids := fields.get("token_ids"), list) else None
    for name, value in fields.items():
        if name in ("text", "extra") or _is_blank(value):
            continue
        has_other_length = _MASK.fullmatch(name) and isinstance(value, list) and len(value) != tokens
        if has_other_length or is_mask(name, value) or is_weight(name, value):
            what = (
                "a rollout is trained whole. To leave a turn out, give the rollout messages, and that one a weight of 0"
            )
        elif holds_media(name, value) or (_TURN_CONTENT.fullmatch(name) and isinstance(value, str | list | dict)):
            what = "all of a rollout must be in its text, or in its messages"
        elif is_imitated and is_bad_label(name, value):
            what = "it marks the rollout as bad. Select rollouts with --min-reward"
        elif not is_cut_off and value in _SAYS_CUT_OFF.get(name, ()):
            what = "only a finish_reason of length marks a rollout as cut off"
        else:
            continue
        advice = f"If it is only a note, pass --rename-columns rollouts.{name}="
        raise BadExample(UNREAD, f"nothing reads a rollout's `{name:.40}`, and {what}. {advice}")


def holds_media(name: str, value: Any, *, beside: Collection[str] = ()) -> bool:
    """Whether the field holds media for the model to see. `beside` those kinds of media, it may say where from."""
    if _NO_INPUT.search(name) or (beside and _is_origin(name, beside)):
        return False
    if isinstance(value, list):
        return any(holds_media(name, each, beside=beside) for each in value[:4])
    if isinstance(value, dict):
        inner = ((name if key in ("bytes", "path", "url") else str(key).lower(), item) for key, item in value.items())
        is_file = "bytes" in value or re.search(_MEDIA_WORD, name)
        return any(
            holds_media(key, item) for key, item in inner if is_file or (not beside and re.search(_MEDIA_WORD, key))
        )
    if isinstance(value, bytes):
        value = base64.b64encode(value[:12]).decode()
    if not isinstance(value, str) or not value.strip():
        return False
    is_one_path = len(value) < 2000 and "\n" not in value and (" " not in value or re.search(_MEDIA_WORD, name))
    return bool(
        _MEDIA_NAME.fullmatch(name) or _MEDIA_CONTENT.match(value) or (is_one_path and _MEDIA_FILE.search(value))
    )


def _is_origin(name: str, kinds: Collection[str]) -> bool:
    """Whether the name is like `image_path` or `coco_url` beside an image, and not `ref_image_path` or `video_path`."""
    qualifier = _QUALIFIER.search(name)
    is_other_kind = any(kind in name and kind not in kinds for kind in ("image", "video"))
    return bool(
        _ORIGIN.search(name)
        and not _OTHER_MEDIA.search(name)
        and (not qualifier or _PLACE.fullmatch(qualifier[1]))
        and (not is_other_kind or name.endswith(("_id", "name")))  # as of the video that the images are frames of
    )


def is_weight(name: str, value: Any) -> bool:
    """Whether the field is a loss weight other than 1."""
    if "loss_" in name and (_WEIGHT.fullmatch(name) or _MASK.fullmatch(name)) and not _numbers(value):
        return value != "default"  # a rule by its name, as in ms-swift, or spans
    return bool(_WEIGHT.fullmatch(name)) and any(each != 1 for each in _numbers(value))


def is_mask(name: str, value: Any) -> bool:
    """Whether the field takes something out of the loss."""
    if _MASK.fullmatch(name) or _TRAINS.fullmatch(name):
        return 0 in _numbers(value)
    return (name == "masked" and 1 in _numbers(value)) or (name == "labels" and -100 in _numbers(value))


def is_bad_label(name: str, value: Any) -> bool:
    if name == "correct":  # a number there is often the index of an option
        return _parsed(value) is False
    if name != "label" and not _VERDICT.fullmatch(name):
        return False
    steps = _parsed(value)
    return any(each is False for each in steps) if isinstance(steps, list) else str(value).strip().lower() in _BAD


def class_number(label: Any) -> int | None:
    """The whole number that a label is or spells."""
    number = _parsed(label)
    return int(number) if isinstance(number, int | float) and not isinstance(number, bool) and number % 1 == 0 else None


def _lacks(prompt: str, value: Any) -> bool:
    """Whether `value` has a text that is not in the prompt, apart from case, punctuation and an option's letter."""
    texts, said = _texts(parsed if isinstance(parsed := _parsed(value), list | dict) else value), _bare(prompt)
    return any(_bare(_OPTION_LABEL.sub("", each)) not in said for each in texts)


def _texts(value: Any) -> Iterator[str]:
    """The texts at any depth, apart from their labels and an assistant's turns."""
    if isinstance(value, dict) and value.get("role", value.get("from")) not in ("assistant", "gpt"):
        main = next((value[key] for key in ("text", "content", "value") if value.get(key)), None)
        yield from _texts(main or [item for key, item in value.items() if key not in _ABOUT_A_TEXT])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)


def _bare(text: str) -> str:
    return re.sub(r"<image>|<video>|\W", "", text.casefold())


def _numbers(value: Any) -> list[float]:
    values = parsed if isinstance(parsed := _parsed(value), list | tuple) else [parsed]  # 0,5 is a tuple
    return [each for each in values if isinstance(each, int | float) and each == each]


def _parsed(value: Any) -> Any:
    """The value that a text spells, as a CSV cell or MMMU's `options` does. Any other value stays as it is."""
    if not isinstance(value, str) or len(value) > 2**17:
        return value
    try:
        with warnings.catch_warnings(action="ignore"):  # of LaTeX's backslashes
            return ast.literal_eval(re.sub(r"(?i)\b(true|false)\b", lambda word: word[0].title(), value))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value


def _is_blank(value: Any) -> bool:
    return value is None or value in ("", [], {})


def unread_columns_error(found: Mapping[str, str], named: Columns, renames: Mapping[str, str]) -> BadExample:
    """`found` says what each such column holds, and `named` is the example under `renames`.

    Each --rename-columns in the advice is whole: it has the renames that were given.
    """
    listed = ", ".join(f"`{name:.40}` ({what})" for name, what in list(found.items())[:2])
    remedies = (
        _remedy(what, [name for name in found if found[name] == what], named, dict(renames))
        for what in dict.fromkeys(found.values())
    )
    drop = _flag({**renames, **dict.fromkeys(found, "")})
    advice = f"The model never sees a dropped column. To drop a note, a copy, or what only a reward reads, pass {drop}"
    return BadExample(UNREAD, ". ".join([f"nothing reads the column {listed}", *filter(None, remedies), advice]))


def _remedy(what: str, names: list[str], named: Columns, renames: dict[str, str]) -> str | None:
    if what == MEDIA:
        return _for_media(names, named, renames)
    if what == CONTEXT:
        return _for_context(names, named, renames)
    if what == OPTIONS:
        return "The options must be written into the question"
    if what == QUESTION:
        return f"If `{names[0]:.40}` is the question, pass {_flag(renames | {names[0]: 'question'})}"
    if what == BAD_LABEL:
        return "Remove such examples, or use --recipe kto with a column `label` of true and false"
    return None


def _for_context(names: list[str], named: Columns, renames: dict[str, str]) -> str:
    """Only `instruction` and `input` are joined, so the question has to be read as the first."""
    prompts = [name for name in ("messages", *PROMPT_COLUMNS) if column_with(name, named)]
    is_text = all(isinstance(named.get(name), str) for name in (*names, *prompts))
    if not (is_text and len(names) == len(prompts) == 1 and prompts[0] in QUESTIONS):
        return "The context must be written into the question"
    if prompts != ["instruction"]:
        renames |= dict.fromkeys([old for old, new in renames.items() if new == prompts[0]] or prompts, "instruction")
    return f"To read it after the question, pass {_flag(renames | {names[0]: 'input'})}"


def _for_media(names: list[str], named: Columns, renames: dict[str, str]) -> str:
    renamed_to = set(map(media_column, renames.values()))
    for name in names:
        if "audio" in name or ("teacher" in name and "video" in name):
            return "Audio, and a teacher's own video, are not supported"
        if not _is_readable(named[name]):
            return f"Move the media of `{name:.40}` to `images` or `videos`, as paths, URLs or data URIs"
        prefix = "rejected_" if re.search("reject|neg", name) else "teacher_" if "teacher" in name else ""
        is_video = "video" in name or re.search(r"(?i)\.(?:mp4|mkv|mov|avi|webm)\b", repr(named[name])[:500])
        column = prefix + ("videos" if is_video else "images")
        if own := column_with(column, named):
            sources = [old for old, new in renames.items() if media_column(new) == column and old not in names]
            for old in sources if own == column and column in renamed_to else [own]:
                renames[old] = "" if _COPY.search(name) else column
        renames[name] = column
    return f"To read the media, pass {_flag(renames)}"


def _is_readable(value: Any) -> bool:
    """Whether a column of media could have this value as it is."""
    if isinstance(value, list):
        return all(map(_is_readable, value))
    if isinstance(value, dict):
        return bool(value.keys() & {"bytes", "path", "url"})
    return not (isinstance(value, str) and (value.startswith("[") or _BARE_BASE64.fullmatch(value)))


def _flag(renames: Mapping[str, str]) -> str:
    return shlex.join(["--rename-columns", *(f"{old}={new}" for old, new in renames.items())])
