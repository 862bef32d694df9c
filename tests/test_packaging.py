import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.runs import ROOT, progress


def test_a_wheel_has_all_that_a_run_needs_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", ROOT], check=True
    )
    venv.create("fresh")
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        "fresh/bin/python",
        "install",
        "--no-deps",
        "--no-index",
    ]
    subprocess.run([*install, *Path("dist").iterdir()], check=True)
    # This lends the dependencies, but not the editable install, whose .pth file stays unread.
    (packages,) = Path("fresh/lib").glob("*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    words = [
        "train",
        "CartPole-v1",
        "--actors",
        "0",
        "--iterations",
        "2",
        "--episodes",
        "4",
        "--out",
        "run",
    ]
    subprocess.run(["fresh/bin/pgkq", *words], check=True)
    assert progress("run")[-1]["iteration"] == 2
    subprocess.run(["fresh/bin/pgkq", "report", "run"], check=True)
    assert "CartPole-v1" in Path("run/report.html").read_text()
    assert (packages / "pgkq_evaluator/page/page.js").exists()
    assert (packages / "pgkq_protos/v1/reward.proto").exists()
