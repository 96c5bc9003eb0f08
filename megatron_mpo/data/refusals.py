"""Faults that show only beside the other examples of a file, or that an option can declare to be meant.

They follow from the traits in the cache, so giving such an option does not tokenize the data again.
"""

import numpy as np

from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.cache.traits import Trait
from megatron_mpo.data.limits import BadExample

FAULTS = {
    Trait.STRAY_TAG: BadExample(
        "tag without media",
        "the prompt has a tag such as <image> or <video>, and the example has no such media. List them in `images` or "
        "`videos`, or if the tag is meant as text, pass --literal-media-tags",
    ),
    Trait.LABEL_0: BadExample(
        "bad label",
        "the example's label marks it as bad, since the file has no class number such as 2. Remove such examples, use "
        "--recipe kto with labels of 1 and 0, or if the label means something else, pass --rename-columns label=",
    ),
    Trait.IMPLIED_PROMPT: BadExample(
        "missing field",
        "the example has no prompt, though others in its file do. If the prompt is what chosen and rejected begin "
        "with, put such examples in a file of their own",
    ),
}


def refused_traits(traits: np.ndarray, options: DatasetConfig) -> Trait:
    """The traits that make an example bad, in a file whose other examples that can be read have `traits`."""
    refused = Trait(0) if options.literal_media_tags else Trait.STRAY_TAG
    if not (traits & int(Trait.CLASS_LABEL)).any():
        refused |= Trait.LABEL_0
    if not (traits & int(Trait.IMPLIED_PROMPT)).all():
        refused |= Trait.IMPLIED_PROMPT
    return refused
