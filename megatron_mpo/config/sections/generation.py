"""The options for generating responses, and for training on the policy's own."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megatron_mpo.config.section import Location, Section, as_list


class GenerationConfig(Section):
    """How responses are generated and rewarded: in an online run, in an evaluation, and by sample-rollouts."""

    num_generations: PositiveInt = 8
    """Responses to sample for each prompt."""
    max_new_tokens: PositiveInt = 1024
    """Maximum number of tokens in one response. In an episode it covers all the turns, and the tools' results."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature. 0 decodes greedily."""
    top_p: Annotated[float, Field(ge=1e-6, le=1)] = 1.0
    """Sample only from the likeliest tokens that make up this much probability."""
    rewards: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Reward functions to sum, each as NAME or NAME=WEIGHT. NAME is answer (the final answer matches
    --answer-column), iou (the overlap of its boxes with that column's), format (the response matches
    --format-pattern), soft_overlong (DAPO's length penalty), judge (the verdict of --judge-server), model (the score of
    --reward-model), or your own MODULE:FUNCTION or FILE.py:FUNCTION, which is called with the response's text and the
    example's columns, and returns a number, or None if it does not apply. A function with a parameter named completions
    is called with lists, as in TRL. Either may be async. A training run also applies them to greedy responses to the
    held-out prompts."""
    soft_punish_cache: PositiveInt | None = None
    """The soft_overlong reward falls from 0 to -1 over this many of the last tokens of --max-new-tokens. By default a
    fifth of them, as in DAPO."""
    reward_model: Location | None = None
    """For the model reward: a reward model's Hugging Face folder or Hub name, which each rank loads, or the URL of a
    vLLM that serves it. MEGATRON_MPO_REWARD_API_KEY holds any key."""
    threaded_rewards: bool = False
    """Call your own reward functions that are not async from up to --concurrency threads, as async ones are called at
    once. By default they run one at a time on the main thread."""
    reward_timeout: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Seconds that one call of a reward function may take. A longer call stops the job, and a run saves first. For
    the judge it covers the retries too, and leaves the response without a reward. By default 300, or on several ranks
    half of --distributed-timeout-minutes if that is less."""
    answer_column: str | None = None
    """Column that holds each prompt's ground truth, or a field inside one, as in reward_model.ground_truth. By default
    it is the column named answer."""
    format_pattern: str | None = None
    """Regular expression that a whole response must match to earn the format reward. By default the response must
    give its final answer in a LaTeX box, in <answer> tags, or after 'Final answer:'."""
    top_logprobs: PositiveInt | None = None
    """How many of --teacher-checkpoint's likeliest tokens to store at each position. By default 20."""
    server: Annotated[list[str], BeforeValidator(lambda value: as_list(value or []))] = Field(default_factory=list)
    """Generate on an OpenAI-compatible server, such as http://localhost:8000/v1, or on several replicas that share the
    load. MEGATRON_MPO_API_KEY holds any key."""
    server_api: Literal["vllm", "openai"] = "vllm"
    """The fields that --server takes. vllm is OpenAI's with token ids and more sampling options, as in vLLM and SGLang.
    openai is for a server that has only OpenAI's: it gives text alone, by its own chat template and sampling
    defaults."""
    served_model_name: str | None = None
    """The model's name on --server. By default it is --pretrained-checkpoint."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] = 32
    """Maximum number of responses to generate at once, on each --server or on each rank of a run that samples by
    itself. As many calls of the judge and of async rewards run at once, on each rank that samples."""
    timeout: Annotated[float, Field(ge=1e-3)] = 600.0
    """Seconds to wait for each reply from --server or --judge-server."""
    retries: NonNegativeInt = 8
    """Times to repeat a failed request to --server or --judge-server, with exponential back-off."""


class JudgeConfig(Section):
    """The judge reward: a model on an OpenAI-compatible server that grades each response."""

    judge_server: str | None = None
    """The judge's server, such as http://localhost:8001/v1. MEGATRON_MPO_JUDGE_API_KEY holds any key."""
    judge_model: str | None = None
    """The judge's name on its server. By default the one model that the server lists."""
    judge_prompt: Location | None = None
    """Text file with the judge's prompt, in which {response}, {question}, {finish_reason} and {COLUMN} are filled in.
    The default prompt shows any ground truth, and asks for a score from 0 to 10."""
    judge_pattern: str | None = None
    """Regular expression whose group is the verdict. The last match in the judge's reply counts. By default the verdict
    is the number after 'Score:'."""
    judge_values: Annotated[list[Annotated[str, Field(pattern=r"^.+=-?\d*\.?\d+$")]], BeforeValidator(as_list)] = Field(
        default_factory=list
    )
    """The value of each verdict that is a word, as in yes=1 no=0. Case is ignored."""
    judge_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The lowest and the highest verdict, which become 0 and 1. One outside them is a failure. With the default prompt
    and pattern they are 0 and 10, and otherwise a number stands as it is."""
    judge_images: bool = True
    """Send the prompt's images to the judge."""
    judge_reasoning: bool = False
    """Show the judge the response's reasoning too."""
    judge_after_answer: bool = False
    """Ask the judge only about the responses to which the answer reward gives 0."""
    judge_max_tokens: PositiveInt = 2048
    """Maximum number of tokens in the judge's reply. One that is cut off is a failure."""
    judge_max_failures: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Stop if the judge fails on more than this share of its last 200 responses. Fewer than 100 count as 100."""


class EpisodeConfig(Section):
    """Episodes: responses of several turns, in which the model calls tools and reads their results."""

    tools: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Tools that the model may call. Each is zoom, which crops an image at its full resolution, or your own
    MODULE:FUNCTION or FILE.py:FUNCTION, sync or async, with type hints and a Google-style docstring, as in TRL."""
    environment: str | None = None
    """A class, as MODULE:NAME or FILE.py:NAME, of which each running episode has an instance, as with TRL's
    environment_factory. Its reset gets the example's columns, its get_reward is a reward of weight 1, and its other
    public methods are tools. It may also be a dict of classes, among which the column named environment chooses."""
    max_turns: PositiveInt | None = None
    """Maximum number of the model's turns in an episode. By default only --max-new-tokens bounds them."""
    max_turn_tokens: PositiveInt | None = None
    """Maximum number of tokens in one of the model's turns. A turn that is cut off ends its episode."""
    max_episode_images: NonNegativeInt | None = None
    """Maximum number of images that tools may add to an episode. Results that exceed it are taken back, and end it."""
    tool_timeout: Annotated[float, Field(gt=0, le=1e6)] = 60.0
    """Seconds that a call of a tool may take, after which the model is told that it failed. An environment that takes
    longer to be made, reset or asked for its reward stops the job."""
    episode_timeout: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Seconds after which an episode gets no further result of a tool, and ends. They include its sampling."""

    @property
    def is_on(self) -> bool:
        return bool(self.tools or self.environment)


class PairsConfig(Section):
    """How build-pairs turns rollouts into preference pairs."""

    method: Literal["auto", "correctness", "dropout", "reward"] = "auto"
    """reward pairs higher stored rewards with lower. correctness pairs right responses with wrong ones. dropout pairs a
    response with a copy whose end is generated again without the image. auto is reward for a prompt whose rollouts have
    rewards, or else correctness if it has a ground truth, or else dropout. With --answer-column, correctness comes
    first."""
    max_pairs: PositiveInt = 15
    """Maximum number of pairs to build for one prompt."""
    kept_fraction: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Fraction of a response's tokens that the dropout method keeps before it generates the rest."""


class OnlineConfig(Section):
    """Training on the policy's own samples. A *round* is one batch of rollouts, and the optimizer steps taken on it."""

    on_policy: bool = False
    """Read only the prompts of --data-path, and sample their responses from the policy as it trains."""
    steps_per_generation: PositiveInt = 1
    """Global batches of prompts to sample in one round. Each gets an optimizer step of its own."""
    num_iterations: PositiveInt = 1
    """Passes over the rollouts of a round."""
    dynamic_sample: bool = False
    """Drop each group whose rewards are all equal, and sample further prompts in its place, as DAPO does."""
    max_resample_times: NonNegativeInt = 3
    """Times that --dynamic-sample samples further prompts in one round. The round then trains on what it has."""
    max_staleness: NonNegativeInt = 0
    """Above 0, --server samples while the run trains, and each round takes the first groups to finish. A group is
    dropped if its first token is from weights that are more than this many rounds old."""
    groups_in_flight: PositiveInt | None = None
    """Under --max-staleness N, how many groups are being sampled or wait for a step. More keep --server busier, and
    more of them go stale. By default (N + 1) / 2 rounds' worth."""
    router_replay: Literal["auto", "off", "sampler", "trainer"] = "auto"
    """Train an MoE with the experts that the sampler chose (R3), or with those of the trainer's own pass for the old
    log-probs (R2). auto is sampler if it reports its experts, and else trainer."""
    max_logprob_gap: PositiveFloat = 0.2
    """Stop if the sampler's log-prob of a token differs from the trainer's by more than this, on average."""
    log_prompts: NonNegativeInt = 2
    """Prompts of each round whose rollouts and rewards are written to the samples folder under --save."""

    @property
    def round_steps(self) -> int:
        return self.steps_per_generation * self.num_iterations


class WeightSyncConfig(Section):
    """How a training run gives its weights to --server, which must be vLLM."""

    weight_sync_mode: Literal["disk", "adapter", "nccl"] | None = None
    """Send the weights through a folder, as a LoRA adapter, or by vLLM's transfer engine over NCCL. By default an
    online run with LoRA sends its adapter, if vLLM can apply it, and any other uses a folder."""
    weight_sync_dir: Location | None = None
    """Folder for the weights on their way to --server, which must see it under the same path. By default it is in
    --save."""
    weight_bucket_gb: PositiveFloat | None = None
    """Most weights that are gathered on a GPU at once, for --weight-sync-mode nccl. A larger stack of experts is sent
    expert by expert. By default 1, or the size of the largest other tensor if that is more."""
    server_sleep: bool = False
    """--server shares the run's GPUs, and sleeps while the run trains. It needs vLLM's --enable-sleep-mode."""
    server_wait_minutes: PositiveFloat = 10
    """Minutes to wait for --server to start, or to come back after it has died."""
