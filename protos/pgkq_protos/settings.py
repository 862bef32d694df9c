"""Every setting and its default. Flags, TOML files and keywords are all read through these."""

import difflib
import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)

from pgkq_protos.errors import PgkqError

MAX_EPISODES = 4096
BAYES_BUDGET = 100
Count = Annotated[int, Field(ge=1, le=10**9)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
FullPath = Annotated[Path, AfterValidator(Path.absolute)]
Port = Annotated[int, Field(ge=0, le=65535)]


def _as_saved(values: dict[str, Any]) -> dict[str, Any]:
    """Return what a resumed run would read, so that the first run gets the same."""
    try:
        return json.loads(json.dumps(values))
    except TypeError as error:
        raise ValueError(
            f"They are saved as JSON, so build other objects in a factory ({error})"
        ) from None


class Group(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
        use_attribute_docstrings=True,
    )

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Validate, with one line about the first mistake."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        name = str(problem["loc"][0]) if problem["loc"] else ""
        if problem["type"] == "extra_forbidden":
            nearest = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0)[0]
            raise PgkqError(f"unknown setting {name!r}; did you mean {nearest!r}?")
        message = problem["msg"].removeprefix("Value error, ")
        if not name:
            raise PgkqError(message)
        if problem["type"] == "missing":
            raise PgkqError(f"{name} is needed")
        got = "" if cls.model_fields[name].exclude else f", got {problem['input']!r}"
        raise PgkqError(f"{name}: {message[0].lower()}{message[1:]}{got}")

    @classmethod
    def taken_from(cls, other: "Group") -> Self:
        return cls.model_validate({name: getattr(other, name) for name in cls.model_fields})


class EnvSettings(Group):
    env: str = ""
    """A Gymnasium id, module:Id-v0, or path/to/file.py:factory."""
    env_kwargs: Annotated[dict[str, Any], AfterValidator(_as_saved)] = {}
    """Keyword arguments for the environment, as JSON."""
    max_episode_steps: Count | None = None
    """Cut episodes off after this many steps."""
    info_keys: list[str] = []
    """A key of the environment's info that the reward gets."""
    workdir: FullPath = Field(default_factory=Path.cwd)
    """Where relative paths and your modules are found. [default: the current folder]"""


class AlgoSettings(Group):
    algo: Literal["ppo", "vpg", "sac"] = "ppo"
    """The policy update."""


class RolloutSettings(AlgoSettings, EnvSettings):
    sampling: Literal["rqmc", "random"] = "rqmc"
    """Where a batch's action noise comes from: one scrambled Sobol set, or independent draws."""
    group_size: Annotated[int, Field(ge=1, le=MAX_EPISODES)] = 1
    """Episodes of a batch that share a reset seed."""
    hidden: Annotated[int, Field(ge=1, le=4096)] = 64
    """The width of the policy's and the critic's two hidden layers."""
    policy: str | None = None
    """An RLModule of your own to train, as file.py:Class or module:Class."""
    policy_kwargs: Annotated[dict[str, Any], AfterValidator(_as_saved)] = {}
    """Its model_config, as JSON."""


class CallSettings(Group):
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Episodes scored at once. [default: 1 for code, 4 for HTTP and judge, else 32]"""
    max_attempts: Count = 3
    """The most times that scoring one episode may begin."""
    timeout: Positive = 6 * 3600
    """Seconds of scoring after which training goes on without that episode."""
    patience: Positive = 120
    """Seconds that a service may be out of reach or busy before the run stops."""
    one_score: bool = False
    """Sum per-step rewards into one score an episode."""


class ClientSettings(Group):
    token: SecretStr | None = Field(None, exclude=True)
    """The secret that pgkq's services share. Never saved. [default: $PGKQ_TOKEN]"""
    headers: list[SecretStr] = Field([], exclude=True)
    """'Name: value' to send to an HTTP or gRPC reward. Never saved. [default: $PGKQ_HEADERS]"""
    ca_file: FullPath | None = None
    """A private certificate authority to trust, in PEM."""


class ListenSettings(Group):
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a token."""
    tls_cert: FullPath | None = None
    """Serve TLS with this certificate chain, in PEM."""
    tls_key: FullPath | None = None
    """The certificate's private key, in PEM."""


class RewardSettings(ListenSettings, ClientSettings, CallSettings, EnvSettings):
    reward: str = "env"
    """env, file.py:function, module:function, grpc(s)://, http(s)://, cmd:, judge, human or
    simulated."""
    reward_version: str = ""
    """Any label. Scores bought under different labels are not mixed."""
    reward_delay: Annotated[float, Field(ge=0)] = 0
    """Seconds added to each score, to try out a costly reward."""
    cmd_root: Path | None = None
    """Where cmd: gets a folder for each call. [default: calls/ beside the scores]"""
    cmd_deferred: bool = False
    """The cmd: program only submits a job, which writes the score later."""
    rubric: Path | None = None
    """A text file that tells the judge or the rater what to look for."""
    scale: tuple[int, int] = (1, 5)
    """The lowest and highest rating of a judge or a rater."""
    judge_model: str = ""
    """The model that judges."""
    judge_url: str | None = None
    """An OpenAI-compatible endpoint. [default: $OPENAI_BASE_URL, or OpenAI's]"""
    judge_rpm: Positive = 60
    """The most requests a minute that the judge gets."""
    frames: Annotated[int, Field(ge=0, le=256)] = 0
    """Rendered frames that the judge sees; with 0 it reads the episode as text."""
    frame_size: Annotated[int, Field(ge=16, le=2048)] = 384
    """The longer side of a frame, in pixels."""
    rating_port: Port = 8765
    """The port of the rating page."""
    simulated_range: tuple[float, float] | None = None
    """The returns that the simulated rater gives its lowest and highest rating."""
    simulated_noise: Annotated[float, Field(ge=0)] = 0.5
    """The simulated rater's standard deviation, in rating points."""
    simulated_skips: Share = 0.05
    """The share of episodes that the simulated rater skips."""

    @model_validator(mode="after")
    def _reward_settings_agree(self) -> Self:
        for name, pair in ("scale", self.scale), ("simulated_range", self.simulated_range):
            if pair and pair[0] >= pair[1]:
                raise ValueError(f"{name}: give the lower end first, got {pair}")
        if self.judge_url and ("@" in self.judge_url or "?" in self.judge_url):
            raise ValueError("judge_url is saved, so give credentials in OPENAI_API_KEY or headers")
        return self

    @property
    def slots(self) -> int:
        """How many episodes are scored at once."""
        if (
            self.reward.startswith(("grpc://", "grpcs://"))
            or self.reward == "human"
            or self.cmd_deferred
        ):
            return self.workers or 32
        is_web = self.reward.startswith(("http://", "https://")) or self.reward == "judge"
        return self.workers or (4 if is_web else 1)


class SelectionSettings(AlgoSettings, CallSettings):
    budget: Count | None = None
    """The most episodes sent for scoring. [default: 100 for bayes, else what the run needs]"""
    iterations: Count | None = None
    """Batches to train on. [default: 100 for bayes, else what the budget covers, or 50]"""
    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)] | None = None
    """Episodes rolled out a batch. [default: by length for bayes, else 64, or 2 for sac]"""
    method: Literal["bayes", "kq-reward", "kq-return", "all"] = "bayes"
    """How the gradient is estimated from the paid episodes."""
    select: Literal["quadrature", "random"] = "quadrature"
    """How the episodes to pay for are chosen."""
    paid_per_batch: Count | None = None
    """Episodes paid for a batch. [default: as needed for bayes, 8 for kq-*]"""
    lag: Annotated[int, Field(ge=0, le=1000)] = 0
    """Iterations between buying a score and waiting for it."""
    minimize: bool = False
    """Lower scores are better."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The same seed, scores and hardware give the same run."""
    gamma: Annotated[float, Field(gt=0, le=1)] | None = None
    """The discount on per-step rewards. [default: 0.99 for sac, 0.995 for kq-*, else 1]"""
    credit: Literal["last", "spread"] = "last"
    """Where --method all puts an episode's one score."""
    max_failures: Count = 16
    """Failures in a row that stop the run; half as many before the first score."""
    device: str = "cpu"
    """Where the learner and the Gaussian process compute, such as cuda."""

    @property
    def is_paper_method(self) -> bool:
        return self.method.startswith("kq-")

    @property
    def discount(self) -> float:
        if self.algo == "sac":
            return self.gamma or 0.99
        return self.gamma or (0.995 if self.is_paper_method else 1.0)

    @property
    def batch_size(self) -> int | None:
        """N, or None if it follows the episodes' length."""
        if self.episodes or self.method == "bayes":
            return self.episodes
        return 2 if self.algo == "sac" and self.method == "all" else 64

    @property
    def batch_price(self) -> int | None:
        """n, or None if the method decides."""
        if self.batch_size is None or self.method == "bayes":
            return self.paid_per_batch
        if self.method == "all":
            return self.batch_size
        return self.paid_per_batch or min(8, self.batch_size)

    @property
    def last_iteration(self) -> int:
        if self.iterations:
            return self.iterations
        if self.batch_price and self.budget:
            return math.ceil(self.budget / self.batch_price) + self.lag
        return (100 if self.method == "bayes" else 50) + self.lag

    @property
    def max_paid(self) -> int:
        if self.budget or self.method == "bayes" or not self.batch_price:
            return self.budget or BAYES_BUDGET
        return self.batch_price * (self.last_iteration - self.lag)

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        price, size = self.paid_per_batch, self.batch_size or MAX_EPISODES
        if price and price > size:
            raise ValueError(f"paid_per_batch ({price}) is more than episodes ({size})")
        if price and price != size and self.method == "all":
            raise ValueError(
                "method 'all' pays for every episode: set episodes, not paid_per_batch"
            )
        if self.iterations and self.lag >= self.iterations:
            raise ValueError(f"lag ({self.lag}) must be less than iterations ({self.iterations})")
        return self


class LearnerSettings(SelectionSettings, RolloutSettings):
    optimiser: Literal["adam", "sgd", "nesterov"] = "adam"
    """What steps the policy."""
    learning_rate: Positive | None = None
    """The policy's first step size. [default: 0.01 for vpg, else 0.001]"""
    returns: Literal["to-go", "episode"] = "to-go"
    """What a step is credited with: the rewards from there on, or the whole episode's."""
    baseline: str = "gae"
    """gae, td, value, mean, none, or a file.py:function of the observation."""
    gae_lambda: Share | None = None
    """GAE's lambda. [default: 1 for vpg and kq-*, else 0.9]"""
    discount_steps: bool | None = None
    """Weight step t of the gradient by gamma^t. [default: for kq-* only]"""
    max_kl: Positive = 0.1
    """The most KL divergence that one iteration of ppo may move the policy by."""
    overlap: bool = False
    """Roll out the next batch during selection and the update, so with a policy one update old."""
    epochs: Count = 10
    """PPO's passes over a batch."""
    minibatch: Count = 256
    """Steps in a minibatch of ppo or sac."""
    action_samples: Annotated[int, Field(ge=1, le=1024)] = 4
    """Actions that sac draws at each state for the policy's gradient."""
    replay_steps: Count = 100_000
    """The steps that sac's replay buffer holds."""

    @model_validator(mode="after")
    def _learner_settings_agree(self) -> Self:
        if self.baseline not in BASELINES and not is_code(self.baseline):
            raise ValueError(
                f"baseline: expected {', '.join(BASELINES)} or file.py:function, "
                f"got {self.baseline!r}"
            )
        if self.returns == "episode" and self.baseline in ("gae", "td"):
            raise ValueError("returns 'episode' needs a baseline of value, mean, none or your own")
        if self.algo == "sac" and (self.baseline, self.returns) != ("gae", "to-go"):
            raise ValueError("sac learns from its Q functions, so it takes no baseline or returns")
        return self

    @property
    def step_size(self) -> float:
        return self.learning_rate or (1e-2 if self.algo == "vpg" else 1e-3)

    @property
    def trace_decay(self) -> float:
        if self.baseline != "gae":
            return 0.0 if self.baseline == "td" else 1.0
        if self.gae_lambda is not None:
            return self.gae_lambda
        return 1.0 if self.algo == "vpg" or self.is_paper_method else 0.9

    @property
    def discounts_steps(self) -> bool:
        return self.is_paper_method if self.discount_steps is None else self.discount_steps


class Settings(RewardSettings, LearnerSettings):
    """Everything about a training run."""

    out: Path | None = Field(None, exclude=True)
    """The run folder, which must be new or empty. [default: a new one in runs/]"""
    actors: Annotated[int, Field(ge=0, le=MAX_EPISODES)] | None = None
    """Ray actors that roll out; with 0 the learner does, and no Ray is started.
    [default: 2, or with --ray one for each CPU, as nodes come and go]"""
    ray: str | None = None
    """The address of a Ray cluster to use."""
    selector: str | None = None
    """The address of a selector to use: host:port, or grpcs://host:port."""
    mirror: str | None = None
    """A folder, or an s3:// or gs:// URL, that gets a copy of the run as it grows."""
    known_reward: str | None = None
    """A cheap file.py:function of the episode, added to the reward and never paid for."""
    features: str | None = None
    """A file.py:function that describes an episode to the Gaussian process, by a vector."""
    deterministic: bool = False
    """Equal episodes have equal rewards, so a stored score is used again for free."""
    key: str | None = None
    """An info key, or file.py:function, whose value says which episodes are equal."""
    ledger: Path | None = None
    """An earlier run folder whose scores this run starts from."""
    mix: bool = Field(False, exclude=True)
    """Use earlier scores even though the environment or the reward has changed."""
    quiet: bool = Field(False, exclude=True)
    """Print nothing but notices."""

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if not self.env:
            raise ValueError("name an environment, such as Hopper-v5")
        if self.key and not self.deterministic:
            raise ValueError("key needs deterministic: it says which episodes may share a score")
        for name in "policy", "known_reward", "features":
            if (spec := getattr(self, name)) and not is_code(spec):
                raise ValueError(f"{name}: expected file.py:name or module:name, got {spec!r}")
        if self.mirror and "://" in self.mirror and "@" in self.mirror:
            raise ValueError("mirror is saved, so give credentials in the environment")
        if self.features and self.method != "bayes":
            raise ValueError("features describe whole episodes, which only method 'bayes' models")
        if self.key and not is_code(self.key) and self.key not in self.info_keys:
            self.info_keys = [*self.info_keys, self.key]
        if self.key:
            self.one_score = True  # episodes that share a key need not share their steps
        if self.is_paper_method and (self.one_score or self.reward in RATED):
            raise ValueError(needs_step_rewards(self.method))
        return self


class ComparisonSettings(Settings):
    """Everything about `pgkq compare`."""

    seeds: Annotated[int, Field(ge=1, le=100)] = 1
    """Runs of each of the three kinds."""


class EvaluationSettings(Group):
    """What `pgkq evaluate` takes, besides changes to the run's own settings."""

    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)]
    """Fresh episodes to pay for."""
    explore: bool = False
    """Sample the actions, as in training, in place of taking the most likely ones."""
    video: Path | None = None
    """Film the first episode into this .mp4, .webm or .gif file."""


class ServiceSettings(ListenSettings, ClientSettings):
    port: Port
    """The port to listen on; 0 takes a free one."""
    state: Path = Path("pgkq-state")
    """The folder where this service keeps what was paid for."""


class RewardServerSettings(ServiceSettings, RewardSettings):
    """Everything about `pgkq serve`."""


class CheckSettings(RewardSettings):
    """Everything about `pgkq check`."""

    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)] = 3
    """Episodes to score. The first is scored twice."""
    budget: Count = BAYES_BUDGET
    """The budget to project the time for."""
    dry_run: Path | None = None
    """Pay nothing, and save the judge's exact request in this file."""

    @model_validator(mode="after")
    def _has_env(self) -> Self:
        if not self.env:
            raise ValueError("name an environment with --env")
        return self


RATED = ("judge", "human", "simulated")
NOT_FOR_COMPARING = ("method", "select", "ledger", "mirror")
BASELINES = ("gae", "td", "value", "mean", "none")
OWN_FUNCTION = "<a Python function>"  # stands in the settings for one that was passed as an object
FIXED_FOR_A_RUN = (
    *("method", "select", "algo", "seed", "lag", "minimize", "hidden", "optimiser"),
    *("policy_kwargs", "known_reward", "features", "deterministic", "key", "ledger", "out"),
)


def is_code(spec: str) -> bool:
    return ":" in spec or spec == OWN_FUNCTION


def needs_step_rewards(method: str) -> str:
    return f"method {method!r} needs one reward a step, not one score an episode: use 'bayes'"
