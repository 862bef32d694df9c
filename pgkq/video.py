"""Films an episode by replaying it."""

from fractions import Fraction
from pathlib import Path

import av

from pgkq_evaluator.replay import picture_of, replay
from pgkq_protos.environment import make_env
from pgkq_protos.episode import Episode
from pgkq_protos.errors import PgkqError, Unscorable, describe
from pgkq_protos.settings import EnvSettings

CODECS = {".mp4": ("h264", "yuv420p"), ".webm": ("vp9", "yuv420p"), ".gif": ("gif", "rgb8")}


def film(settings: EnvSettings, episode: Episode, path: Path) -> None:
    if path.suffix.lower() not in CODECS:
        raise PgkqError(f"video: the name must end in {', '.join(CODECS)}, got {path.name!r}")
    codec, pixels = CODECS[path.suffix.lower()]
    try:
        with (
            make_env(settings, render_mode="rgb_array") as env,
            av.open(str(path.absolute()), "w") as file,
        ):
            rate = Fraction(env.metadata.get("render_fps") or 30).limit_denominator(1000)
            stream = file.add_stream(codec, rate)
            assert isinstance(stream, av.VideoStream)
            for step, _ in enumerate(replay(env, episode)):
                frame = av.VideoFrame.from_ndarray(picture_of(env)[..., :3].astype("u1"), "rgb24")
                if step == 0:  # these codecs need even sides
                    stream.width, stream.height = frame.width // 2 * 2, frame.height // 2 * 2
                    stream.pix_fmt = pixels
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
    except (OSError, av.FFmpegError, Unscorable) as error:
        raise PgkqError(f"cannot write the video {path}: {describe(error)}") from error
