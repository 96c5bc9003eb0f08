"""The options for reading examples."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
)

from megatron_mpo.config.section import Fraction, Location, Locations, Section, TemplateArguments, as_list


class DatasetConfig(Section):
    """The examples, and how they are tokenized and packed into micro-batches."""

    data_path: Locations = Field(default_factory=list)
    """The examples: files, folders, globs, data sets on the Hugging Face Hub, or meta files like MMPR's, which list
    data sets in InternVL's JSON format. PATH#N takes a random N of its examples."""
    mock_data: bool = False
    """Train on random examples in place of --data-path, to time a layout. They are about as long as MMPR's."""
    data_weights: Annotated[list[PositiveFloat], BeforeValidator(as_list)] | None = None
    """Relative weight of each --data-path in an epoch. By default every example is taken once."""
    valid_data_path: Locations = Field(default_factory=list)
    """Held-out examples for evaluation, given in the same ways as --data-path."""
    valid_fraction: Fraction = 0.0
    """Hold out this fraction of the training prompts for evaluation. Examples that share a prompt or an image stay on
    one side."""
    valid_shares: Literal["nothing", "images", "prompts"] = "nothing"
    """What the held-out examples are meant to share with the training examples: nothing; images, to ask new questions
    about them; or whole prompts, to score the training data itself. One that shares more is left out and listed."""
    preprocess: Annotated[str, Field(pattern=r".[:.].")] | None = None
    """Your function, as MODULE:FUNCTION or FILE.py:FUNCTION, that maps each row of the files to a row of a known
    format. It runs before --rename-columns, and once: its code is part of the cache's key."""
    rename_columns: Annotated[list[Annotated[str, Field(pattern="^[^=]+=[^=]*$")]], BeforeValidator(as_list)] = Field(
        default_factory=list
    )
    """Read columns under other names, each as OLD=NEW, such as good=chosen. OLD= drops the column, though rewards
    still get it. COLUMN.OLD is a field of the column's turns or rollouts. Several columns may become images."""
    min_reward: float | None = None
    """For sft and drafts on a rollouts file, train only on the rollouts that have at least this reward."""
    literal_media_tags: bool = False
    """A tag such as <image> in a prompt without such media is meant as text. By default the example is bad."""
    template_plain_rows: bool = False
    """Apply the chat template to examples whose prompt and responses are plain strings. By default they get none."""
    keep_plain_rows: bool = False
    """Examples of plain strings are meant to get no chat template, though others are chats. By default such a mixture
    is refused."""
    chat_template: Location | None = None
    """File with a Jinja chat template to use in place of the model's own. Checkpoints and exports carry it."""
    chat_template_kwargs: TemplateArguments | None = None
    """Arguments for the chat template, as a JSON object such as {"enable_thinking": false}. An example's own
    chat_template_kwargs column overrides them. It implies --template-plain-rows."""
    system_prompt: Annotated[str, Field(min_length=1)] | None = None
    """System message for each example that has none of its own. It implies --template-plain-rows."""
    loss_turns: Literal["all", "last"] = "all"
    """Which assistant turns are supervised, in a chat and in a response of several turns."""
    loss_scale: Literal["default", "ignore_empty_think"] = "default"
    """Which of a supervised turn's tokens have a loss: all, or all but an empty <think></think> at its start."""
    train_empty_think: bool = False
    """Answers without reasoning are meant to teach the model to skip its reasoning, where the chat template puts an
    empty <think></think> before them. By default such data is refused."""
    media_root: Location | None = None
    """Folder that relative image and video paths start from. By default it is the data file's folder."""
    allow_remote_media: bool = False
    """Download images and videos that examples give as http or https URLs."""
    shuffle: bool = True
    """Shuffle the examples each epoch. Without it, steps take them in file order."""
    pairs_per_prompt: PositiveInt = 1
    """Keep up to this many examples of a prompt together in the shuffle, so that a step computes their prompt, images
    and common responses once. A step then sees fewer distinct prompts. Each example still comes once an epoch."""
    seq_length: PositiveInt = 8192
    """Maximum number of tokens in one packed micro-batch. A pair, a chat, or a prompt with any one of its rollouts
    that is longer is skipped and counted."""
    truncate_responses: bool = False
    """Truncate the responses of an example that exceeds --seq-length, instead of skipping the example."""
    share_prompt: bool = True
    """Compute what a step's examples have in common once: a prompt with its images, a response, or a tool's call and
    result. Turning it off gives the same loss, with more computation."""
    min_pixels: PositiveInt | None = None
    """Scale smaller images up to this many pixels. By default it is the limit of the model's image processor."""
    max_pixels: PositiveInt | None = None
    """Scale larger images down to this many pixels. The default applies only if it is below the image processor's
    limit. A model that cuts images into tiles, like SmolVLM, has no default: a value that you give caps its tiles."""
    video_max_pixels: PositiveInt | None = None
    """Scale a video down until its sampled frames together have at most this many pixels."""
    video_fps: PositiveFloat | None = None
    """Frames to sample from each second of a video. By default it is the rate of the model's video processor."""
    video_max_frames: Annotated[int, Field(ge=2)] | None = None
    """Maximum number of frames to sample from a video. By default it is the limit of the model's video processor, or
    16 if that has none."""
    on_bad_row: Literal["error", "skip"] = "error"
    """What to do with an example that cannot be used: stop with an error, or skip it and list it."""
    max_skipped_fraction: Annotated[float, Field(ge=0, le=1)] | None = None
    """Stop if more than this share of the examples of any --data-path or --valid-data-path would be skipped, as too
    long or as bad. By default it is 0.05, or two examples if that is more."""
    data_cache_path: Location | None = None
    """Folder for tokenized examples and cached reference log-probs. By default ~/.cache/megatron_mpo."""
    num_workers: PositiveInt | None = None
    """Each rank's processes for tokenizing, and threads for decoding media. By default its share of the cores."""
