# Set what to train in .env, not here: see deploy/env.example and docs/deployment.md.
name: pgkq

x-service: &service
  image: pgkq
  pull_policy: never
  user: ${PGKQ_UID:-1000}:${PGKQ_GID:-1000}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: on-failure:5
  stop_grace_period: 30s
  volumes: ["shared:/shared"]
  depends_on: &after-setup
    setup: {condition: service_completed_successfully}

# For the containers that run the user's code.
x-user-code: &user-code
  env_file: [{path: .env, required: false}]
  environment: [PGKQ_CONFIG, PGKQ_RUN, PGKQ_ENV, PGKQ_REWARD, PGKQ_BUDGET, PGKQ_ITERATIONS]
  extra_hosts: ["host.docker.internal:host-gateway"]

x-project: &project
  type: bind
  source: ${PGKQ_PROJECT:-.}
  target: /project
  bind: {create_host_path: false}

x-grpc-health: &grpc-health
  test: [CMD, python, /opt/pgkq/deploy/roles.py, health]
  interval: 5s
  timeout: 20s
  start_period: 5m

x-ray-health: &ray-health
  <<: *grpc-health
  test: [CMD, bash, -c, "< /dev/tcp/$$HOSTNAME/6380"]

services:
  # Makes the secrets, and checks the settings, the environment and the reward before all else.
  setup:
    <<: [*user-code, *service]
    command: setup
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args:
        BASE: ${PGKQ_BASE:-python:3.11-slim-bookworm}
        APT: ${PGKQ_APT:-}
        PIP: ${PGKQ_PIP:-}
        TORCH_INDEX: ${PGKQ_TORCH_INDEX:-}
    pull_policy: build
    restart: "no"
    depends_on: {}
    volumes: ["shared:/shared", *project]

  reward: &reward
    <<: [*user-code, *service]
    command: reward
    healthcheck: *grpc-health
    volumes: ["shared:/shared", "scores:/state", {<<: *project, read_only: true}]

  rater:
    <<: *reward
    command: rater
    profiles: [human]
    ports: ["127.0.0.1:${PGKQ_RATING_PORT:-8765}:${PGKQ_RATING_PORT:-8765}"]
    volumes: ["shared:/shared", "ratings:/state", {<<: *project, read_only: true}]

  selector:
    <<: *service
    command: selector
    healthcheck: *grpc-health
    volumes: ["shared:/shared", "ledger:/state"]

  head:
    <<: *service
    command: head
    healthcheck: *ray-health
    shm_size: 1gb

  worker:
    <<: [*user-code, *service]
    command: worker
    healthcheck: *ray-health
    shm_size: 1gb
    scale: 2
    depends_on:
      head: {condition: service_healthy}

  learner:
    <<: [*user-code, *service]
    command: learner
    healthcheck: *ray-health
    shm_size: 1gb
    restart: "no"
    volumes: ["shared:/shared", *project]
    depends_on:
      head: {condition: service_healthy}
      selector: {condition: service_healthy}
      reward: {condition: service_healthy}
      rater: {condition: service_healthy, required: false}

volumes:
  shared:
  scores:
  ratings:
  ledger:
