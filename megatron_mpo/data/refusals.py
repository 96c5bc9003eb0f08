"""Faults that show only beside the other examples of a file, or that an option can declare to be meant.

They follow from the traits in the cache, so giving such an option does not tokenize the data again.
"""

import numpy as np

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.cache.traits import ExampleFlags
from megatron_mpo.data.limits import BadExample

FAULTS = {
    ExampleFlags.STRAY_TAG: BadExample(
        "tag without media",
        "the prompt has a tag such as <image> or <video>, and the example has no such media. List them in `images` or "
        "`videos`, or if the tag is meant as text, pass --literal-media-tags",
    ),
    ExampleFlags.LABEL_0: BadExample(
        "bad label",
        "the example's label marks it as bad, since the file has no class number such as 2. Remove such examples, use "
        "--recipe kto with labels of 1 and 0, or if the label means something else, pass --rename-columns label=",
    ),
    ExampleFlags.IMPLIED_PROMPT: BadExample(
        "missing field",
        "the example has no prompt, though others in its file do. If the prompt is what chosen and rejected begin "
        "with, put such examples in a file of their own",
    ),
}


def refused_traits(traits: np.ndarray, options: DatasetConfig) -> ExampleFlags:
    """The traits that make an example bad, in a file whose other examples that can be read have `traits`."""
    refused = ExampleFlags(0) if options.literal_media_tags else ExampleFlags.STRAY_TAG
    if not (traits & int(ExampleFlags.CLASS_LABEL)).any():
        refused |= ExampleFlags.LABEL_0
    if not (traits & int(ExampleFlags.IMPLIED_PROMPT)).all():
        refused |= ExampleFlags.IMPLIED_PROMPT
    return refused
