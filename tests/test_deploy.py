"""What can be checked of the deployments without an engine or a cluster. See also tests/live."""

import io
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

import pgkq
from pgkq_actors import shipping
from pgkq_protos.settings import Settings
from tests.support.runs import REWARDS, ROOT, command, outcome, records, train


@pytest.mark.parametrize("name", ["aws", "gcp", "machines"])
def test_a_cluster_file_passes_rays_validation_and_inherits_no_command(name):
    written = yaml.safe_load((ROOT / f"deploy/{name}.yaml").read_text())
    config = prepare_config(written)
    validate_config(config)
    commands = [line for key in config if key.endswith("_commands") for line in config[key]]
    assert all(line.startswith(("~/pgkq/deploy/node.sh", "sudo apt-get")) for line in commands)
    for kind, node in written.get("available_node_types", {}).items():
        assert ("spot" in str(node).lower()) == (kind != config["head_node_type"])


def test_compose_publishes_on_loopback_only_and_never_restarts_for_ever():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    assert {name for name, service in services.items() if "ports" in service} == {"rater"}
    assert services["rater"]["ports"][0].startswith("127.0.0.1:")
    for name, service in services.items():
        assert re.fullmatch(r"no|on-failure:\d", service["restart"])
        assert service["user"].startswith("${PGKQ_UID:-1000}")
        assert name == "setup" or service["healthcheck"]["test"]


def test_every_variable_of_the_example_is_read():
    read = (ROOT / "docker-compose.yml").read_text() + (ROOT / "deploy/roles.py").read_text()
    for name in re.findall(r"#PGKQ_(\w+)=", (ROOT / "deploy/env.example").read_text()):
        assert f"PGKQ_{name}" in read or name.lower() in Settings.model_fields


def test_workers_get_code_and_assets_but_no_secrets_runs_or_environments(monkeypatch):
    names = "env.py assets/a.xml .env .git/x runs/a/run.json runs/a/x venv/pyvenv.cfg venv/lib/x.py"
    for path in map(Path, names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("12345")
    with tarfile.open(fileobj=io.BytesIO(shipping.pack(Path.cwd()))) as archive:
        assert sorted(archive.getnames()) == ["assets/a.xml", "env.py"]
    monkeypatch.setattr(shipping, "MAX_BYTES", 9)
    with pytest.raises(pgkq.PgkqError, match="set --workdir"):
        shipping.pack(Path.cwd())


def test_a_lost_machine_costs_no_score_that_was_used(calls):
    def lose(line):
        if line.iteration == 5:
            shutil.copytree("mirror", "as-it-was", ignore=shutil.ignore_patterns("*.partial"))
            raise KeyboardInterrupt

    options = {"budget": 20, "iterations": 8, "paid_per_batch": 2}
    with pytest.raises(KeyboardInterrupt):
        train("lost", f"{REWARDS}:counted", mirror="mirror", on_iteration=lose, **options)
    assert command("fetch", "as-it-was", "found").returncode == 0
    assert records("found") == records("lost")
    run = pgkq.resume("found", mirror="as-it-was")
    assert len(calls()) == len(set(calls())) == run.paid
    pgkq.fetch("as-it-was", "again")
    train("whole", f"{REWARDS}:counted", **options)
    assert outcome("again") == outcome("found") == outcome("whole")


@pytest.mark.parametrize(
    ("mirror", "cause"),
    [
        ("taken", "not empty"),
        ("taken/file/below", "cannot use the mirror"),
        ("ftp2://x", "cannot use"),
    ],
)
def test_a_mirror_that_cannot_serve_is_refused_before_the_run_starts(mirror, cause):
    Path("taken").mkdir()
    Path("taken/file").touch()
    with pytest.raises(pgkq.PgkqError, match=cause):
        train("run", mirror=mirror)
    assert not Path("run").exists()
