"""`pgkq evaluate`: pay for fresh episodes of a run's policy, apart from its training."""

import json
import os
import secrets
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from pgkq.annotator import Annotator
from pgkq.config import gather
from pgkq.endpoints import reward_source
from pgkq.folder import Manifest, claimed
from pgkq.paying import pay_for
from pgkq.plans import check_given_again, saved_settings
from pgkq.results import EVALUATIONS, RESULT, Evaluation, describe_estimate, records_of
from pgkq.signals import sigterm_as_interrupt
from pgkq.wiring import single_threaded
from pgkq_actors.policy import Weights
from pgkq_actors.rollout import Batch, LocalSampler
from pgkq_evaluator.backends import RewardFunction
from pgkq_evaluator.identity import reward_identity
from pgkq_learner.checkpoint import Checkpoint
from pgkq_protos.episode import Episode, place_of
from pgkq_protos.errors import PgkqError
from pgkq_protos.settings import EvaluationSettings, Settings
from pgkq_protos.storage import replace_file, writing
from pgkq_selector.estimate import FEWEST_FOR_INTERVAL, final_estimate

REQUEST = "request.json"
SCRAMBLES, FEWEST_A_SCRAMBLE = FEWEST_FOR_INTERVAL, 4


class Request(BaseModel):
    """All that decides an evaluation. An unfinished one is taken up by an equal request."""

    iteration: int
    episodes: int
    explore: bool
    scrambles: int  # 0 for independent episodes
    identity: dict[str, Any]


def evaluate(
    dir: str | os.PathLike[str], reward: RewardFunction | str | None = None, **options: Any
) -> Evaluation:
    """Measure a run's policy. The keywords are the flags of `pgkq evaluate`."""
    run, (values, functions) = Path(dir), gather({"reward": reward, **options})
    own = {name: values.pop(name) for name in EvaluationSettings.model_fields if name in values}
    wanted = EvaluationSettings.parse(own)
    settings = Settings.parse(
        saved_settings(run) | values | {"baseline": "gae", "returns": "to-go"}
    )
    settings = settings.model_copy(update={"features": None})
    check_given_again(settings, functions, ["reward", "known_reward", "key"])
    is_rqmc = wanted.explore and settings.sampling == "rqmc"
    is_rqmc &= wanted.episodes >= SCRAMBLES * FEWEST_A_SCRAMBLE
    settings.sampling = "rqmc" if is_rqmc else "random"

    with ExitStack() as stack:
        stack.enter_context(sigterm_as_interrupt())
        stack.enter_context(single_threaded())
        sampler = stack.enter_context(closing(LocalSampler(settings)))
        identity = reward_identity(settings, functions.get("reward"))
        manifest, saved = (
            Manifest.of(settings, identity, sampler.policy.layouts),
            Checkpoint.load(run),
        )
        trained = Manifest.load(run)
        if manifest.layouts != trained.layouts:
            raise PgkqError(f"the environment's spaces are not those of {run}")
        request = Request(
            iteration=saved.progress.iteration if saved.progress else 0,
            episodes=wanted.episodes,
            explore=wanted.explore,
            scrambles=SCRAMBLES * is_rqmc,
            identity=manifest.identity,
        )
        stack.enter_context(claimed(run / EVALUATIONS))
        folder = _folder_for(request, run / EVALUATIONS)
        source = reward_source(stack, settings, functions.get("reward"), folder)
        episodes = _fresh(sampler, saved.learner["policy"], request, settings.seed, folder)
        candidates = list(map(Annotator(settings, functions), episodes))
        if wanted.video:
            from pgkq.video import film

            film(settings, episodes[0], wanted.video)
        with writing(folder):
            folder.mkdir(exist_ok=True)
        replace_file(folder / REQUEST, request.model_dump_json(indent=2).encode())
        _say(settings, f"This pays for {len(episodes)} episodes, recorded in {folder}")
        records = pay_for(candidates, source, settings, folder)

        is_same = manifest.identity == trained.identity
        scrambles = {record.id: place_of(record.id)[0] for record in records} if is_rqmc else None
        result = Evaluation(
            **vars(final_estimate(records, records_of(run) if is_same else [], scrambles)),
            iteration=request.iteration,
            explore=request.explore,
            scrambles=request.scrambles,
            paid=sum(record.is_bought for record in records),
            is_same_task=is_same,
        )
        replace_file(folder / RESULT, result.model_dump_json(indent=2).encode())
    _say(settings, f"Return: {describe_estimate(result, result.explore)}.")
    if not is_same:
        _say(settings, "The environment or the reward is not the one that this run trained on.")
    if result.mean is None:
        raise PgkqError(f"no episode got a score: {records[-1].reason}")
    return result


def _folder_for(request: Request, parent: Path) -> Path:
    numbers = sorted(int(path.name) for path in parent.iterdir() if path.name.isdecimal())
    for folder in (parent / f"{number:03d}" for number in numbers):
        is_open = (folder / REQUEST).exists() and not (folder / RESULT).exists()
        if is_open and json.loads((folder / REQUEST).read_bytes()) == request.model_dump():
            return folder
    return parent / f"{max(numbers, default=0) + 1:03d}"


def _fresh(
    sampler: LocalSampler, weights: Weights, request: Request, run_seed: int, folder: Path
) -> list[Episode]:
    """Return episodes that neither training nor another evaluation has seen, a batch a scramble."""
    seed = int(np.random.default_rng([run_seed, int(folder.name), 7]).integers(2**63))
    name, parts = (
        secrets.token_hex(6),
        np.array_split(range(request.episodes), request.scrambles or 1),
    )
    batches = [
        Batch(name, seed, i, len(part), True, request.explore) for i, part in enumerate(parts)
    ]
    return [rollout.episode for batch in batches for rollout in sampler.sample(weights, batch)]


def _say(settings: Settings, text: str) -> None:
    if not settings.quiet:
        print(text, flush=True)
