"""Recipes that suit any checkpoint. They set no parallelism and freeze nothing."""

from megatron_mpo.config import Config

# Qwen3-VL spends a token on each 32 x 32 pixels. Its own cap allows 16,384 tokens for one image.
MAX_PIXELS = 1280 * 32 * 32
VIDEO_MAX_PIXELS = 4096 * 32 * 32 * 2  # a video's token covers two frames


def _one_epoch(*, lr: float, global_batch_size: int) -> Config:
    cfg = Config()
    cfg.train.global_batch_size = global_batch_size
    cfg.optimizer.lr = lr
    cfg.optimizer.weight_decay = 0.05
    cfg.scheduler.lr_warmup_fraction = 0.05
    cfg.dataset.max_pixels = MAX_PIXELS
    cfg.dataset.video_max_pixels = VIDEO_MAX_PIXELS
    return cfg


def mpo_config() -> Config:
    """Mixed Preference Optimization, with the settings of arXiv:2411.10442."""
    cfg = _one_epoch(lr=5e-6, global_batch_size=256)
    cfg.objective.loss_types = ["sigmoid", "bco_pair", "sft"]
    cfg.objective.loss_weights = [0.8, 0.2, 1.0]
    return cfg.as_defaults()


def dpo_config() -> Config:
    """Direct Preference Optimization, arXiv:2305.18290."""
    cfg = _one_epoch(lr=1e-6, global_batch_size=128)
    cfg.objective.loss_types = ["sigmoid"]
    return cfg.as_defaults()


def kto_config() -> Config:
    """KTO, arXiv:2402.01306, on single responses that are labelled true or false."""
    cfg = dpo_config()
    cfg.objective.loss_types = ["kto"]
    return cfg.as_defaults()


def bco_config() -> Config:
    """Binary Classifier Optimization, arXiv:2404.04656, on single responses that are labelled true or false."""
    cfg = dpo_config()
    cfg.objective.loss_types = ["bco"]
    return cfg.as_defaults()


def reward_model_config() -> Config:
    """A scalar reward model, trained on pairs by the Bradley-Terry loss."""
    cfg = _one_epoch(lr=1e-5, global_batch_size=128)
    cfg.objective.loss_types = ["bradley_terry"]
    return cfg.as_defaults()


def sft_config() -> Config:
    """Supervised fine-tuning on chats, or on the chosen side of pairs."""
    cfg = _one_epoch(lr=1e-5, global_batch_size=128)
    cfg.objective.loss_types = ["sft"]
    return cfg.as_defaults()


def grpo_config() -> Config:
    """Group Relative Policy Optimization on sampled rollouts, arXiv:2402.03300."""
    cfg = _one_epoch(lr=1e-6, global_batch_size=64)
    cfg.optimizer.weight_decay = 0.0
    cfg.scheduler.lr_decay_style = "constant"
    cfg.scheduler.lr_warmup_fraction = None
    cfg.dataset.seq_length = 16384  # so that most groups of rollouts compute their prompt once
    cfg.objective.loss_types = ["grpo"]
    cfg.objective.beta = 0.04
    return cfg.as_defaults()


def distill_config() -> Config:
    """Distillation from a frozen teacher, by KL(teacher || student) unless --gkd-lambda says otherwise."""
    cfg = _one_epoch(lr=1e-5, global_batch_size=64)
    cfg.optimizer.weight_decay = 0.0
    cfg.optimizer.adam_beta2 = 0.95
    cfg.objective.loss_types = ["gkd"]
    return cfg.as_defaults()


def grpo_online_config() -> Config:
    """GRPO on responses that the policy samples as it trains."""
    return _online(grpo_config(), rewards=["answer"])


def mpo_online_config() -> Config:
    """MPO on pairs of a better and a worse response, which the policy samples as it trains."""
    cfg = mpo_config()
    cfg.train.global_batch_size = 32  # a prompt gives up to 15 pairs
    cfg.dataset.seq_length = 16384
    return _online(cfg, rewards=["answer"])


def distill_online_config() -> Config:
    """Distillation on responses that the student samples as it trains, as in GKD, arXiv:2306.13649."""
    cfg = distill_config()
    cfg.generation.num_generations = 4
    return _online(cfg, rewards=[])


def _online(cfg: Config, *, rewards: list[str]) -> Config:
    cfg.online.on_policy = True
    cfg.generation.rewards = rewards
    return cfg.as_defaults()


def dspark_config() -> Config:
    """A draft model for speculative decoding, with the settings of DSpark, arXiv:2607.05147."""
    cfg = _one_epoch(lr=6e-4, global_batch_size=512)
    cfg.train.epochs = 10
    cfg.optimizer.weight_decay = 0.0
    cfg.scheduler.lr_warmup_fraction = 0.04
    cfg.dataset.seq_length = 4096
    cfg.objective.loss_types = ["draft_ce", "draft_l1", "draft_confidence"]
    cfg.objective.loss_weights = [0.1, 0.9, 1.0]
    return cfg.as_defaults()


def dflash_config() -> Config:
    """DSpark's baseline: the same draft with neither a Markov nor a confidence head, on cross-entropy alone."""
    cfg = dspark_config()
    cfg.objective.loss_types = ["draft_ce"]
    cfg.draft.markov_rank = 0
    return cfg.as_defaults()
