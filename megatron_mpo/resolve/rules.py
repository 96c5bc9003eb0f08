"""The table that judges each command's options: those that it would ignore, and those that cannot work together.

Giving an option that would be ignored is an error, unless it is harmless. Nothing here imports torch.
"""

from megatron_mpo.config.losses import unknown_losses
from megatron_mpo.config.schema import (
    SECTION_OF,
)
from megatron_mpo.config.section import flag
from megatron_mpo.config.user_code import users_functions
from megatron_mpo.errors import ConfigErrors
from megatron_mpo.resolve import OptionContext, conflicts
from megatron_mpo.resolve.conflicts import Check
from megatron_mpo.resolve.generation_rules import (
    EVALUATING,
    GENERATING_IN_TRAINING,
    NO_SERVER,
    ONLY_PROMPTS,
    REQUESTS,
    REWARDS,
    SERVER,
)
from megatron_mpo.resolve.option_rule import OptionRule, has_server, needs
from megatron_mpo.resolve.training_rules import (
    HF_MODEL,
    MEDIA,
    ON_TRANSFORMERS,
    PART_RATES,
    TRAINING,
    TRAINING_BY_OPTIONS,
    VALID_SHARES,
)

_OFF_AT_ZERO = (
    "min_lr",
    "label_smoothing",
    "moe_aux_loss_coeff",
    "simpo_gamma",
    "lora_dropout",
    *PART_RATES,
    "teacher_advantage",
    "center_rewards_coefficient",
)
_OFF = (("bco_shift", "none"), ("reference", "model"), ("router_replay", "off"))

RULES: dict[str, tuple[OptionRule | Check, ...]] = {
    "train at once": (conflicts.missing_for_training, *conflicts.OF_OPTIONS_ALONE),
    "train": (*TRAINING, *GENERATING_IN_TRAINING, *MEDIA, *ON_TRANSFORMERS, *conflicts.OF_TRAINING),
    "train with data": (conflicts.schedule, conflicts.best_metric),
    "eval at once": (conflicts.missing_for_eval,),
    "eval": (*TRAINING, *MEDIA, *EVALUATING, *ON_TRANSFORMERS, *conflicts.OF_EVAL),
    "sample-rollouts": (
        *MEDIA,
        *SERVER,
        *REWARDS,
        NO_SERVER,
        OptionRule(
            ["concurrency"],
            lambda job: not (has_server(job) or users_functions(job.cfg)),
            "there is no --server, judge or function of your own",
        ),
        needs(["top_logprobs"], "teacher_checkpoint"),
        conflicts.episodes_need_tokens,
        conflicts.one_local_teacher,
        conflicts.rewards,
    ),
    "score-rollouts": (*MEDIA, *REWARDS, NO_SERVER, conflicts.rewards),
    "build-pairs": (
        *MEDIA,
        *SERVER,
        needs(["concurrency", *REQUESTS], "server"),
        OptionRule(
            ["answer_column"],
            lambda job: job["method"] in ("dropout", "reward"),
            "--method {cfg.pairs.method} reads no ground truth",
        ),
        OptionRule(
            ["kept_fraction", "server", "max_new_tokens", "temperature", "top_p"],
            lambda job: job["method"] in ("correctness", "reward"),
            "--method {cfg.pairs.method} generates nothing",
            default_passes=True,
        ),
    ),
    "launch": (
        *(rule for rule in TRAINING_BY_OPTIONS if not rule.harmless),
        lambda job: unknown_losses(job["loss_types"]),
        *conflicts.OF_OPTIONS_ALONE,
        OptionRule(
            ["gpus", "gpu_memory_gb", "example_tokens", "response_tokens", "gpu_type"],
            lambda job: not job["dry_run"],
            "it is for --dry-run, and torchrun sets the ranks of a real run",
        ),
    ),
    "cache": (needs(["older_than_days", "max_gb"], "prune"),),
    "convert-checkpoint": (
        OptionRule(["merge_into"], lambda job: job["action"] not in ("export", "merge"), "it is for export"),
        OptionRule(
            ["max_shard_gb"],
            lambda job: job["action"] not in ("export", "merge") and job["keys"] != "megatron",
            "it is for export, and for import --keys megatron",
        ),
        OptionRule(["keys"], lambda job: job["action"] != "import", "it is for import"),
        HF_MODEL,
    ),
    "check-data": (
        *MEDIA,
        *REWARDS,
        HF_MODEL,
        ONLY_PROMPTS,
        VALID_SHARES,
        # These are harmless, so that the command takes the run_config.yaml of any run.
        OptionRule(["max_new_tokens"], lambda job: not job["on_policy"], "the recipe is not online", harmless=True),
        OptionRule(
            ["rewards", "tools", "environment"],
            lambda job: not job.cfg.generates,
            "the run would generate nothing",
            harmless=True,
        ),
        conflicts.rewards,
    ),
    **dict.fromkeys(("eval-draft", "quantize", "to-mla"), MEDIA),
}
"""The rules of each command. Those `at once` need only the options, and those `with data` the examples too.

`launch` is the command line of `train`, whose own flags a Python caller does not have.
"""


def judge(job: OptionContext) -> frozenset[str]:
    """Refuse, in one message, all that is wrong with a job's options. Reset in `job.cfg` those that it ignores.

    Returns the names of the ignored options.
    """
    cfg, errors, rules = job.cfg, ConfigErrors(), RULES[job.command]
    ignoring = [rule for rule in rules if isinstance(rule, OptionRule) and rule.when(job)]
    ignored = [(name, rule) for rule in ignoring for name in rule.options]
    # If several rules apply to an option, the later one is the more basic reason.
    for name, rule in {name: rule for name, rule in ignored if _asks_for_something(job, name, rule)}.items():
        because = rule.because.format(cfg=cfg, loss=job.objective, model=job.model and job.model.arch.name)
        if rule.harmless:
            cfg.command_line.harmless.append(f"{flag(name)} ({because})")
        else:
            where = f" ({SECTION_OF[name]}.{name} in a config)" if name in SECTION_OF else ""
            errors.add(f"{cfg.flag_of(name)} would have no effect, because {because}. Remove it{where}.")
    names = frozenset(name for name, _ in ignored)
    for name in names & SECTION_OF.keys():
        cfg.reset(name)
    for check in (rule for rule in rules if not isinstance(rule, OptionRule)):
        with errors.collecting():
            errors.add(*check(job))
    errors.raise_if_any()
    return names


def _asks_for_something(job: OptionContext, name: str, rule: OptionRule) -> bool:
    """Whether the user gave the option a value other than "off". Turning off an ignored option is no error."""
    value = job[name]
    if name not in SECTION_OF:
        return value is not None
    section = job.cfg.section_of(name)
    if not section.given(name) or (rule.default_passes and value == section.default(name)):
        return False
    if name.endswith("_parallel_size"):
        return value != 1
    if name in _OFF_AT_ZERO:
        return value != 0
    return value is not False and value != [] and (name, value) not in _OFF
