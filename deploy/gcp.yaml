# Google Cloud, on Debian 12. This passes Ray's validation, and has not been run in a cloud.
cluster_name: pgkq
max_workers: 16

provider:
  type: gcp
  region: us-west1
  availability_zone: us-west1-a
  project_id: your-project
  cache_stopped_nodes: false  # so that `ray down` leaves nothing to be billed
auth:
  ssh_user: pgkq

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 40
            sourceImage: projects/debian-cloud/global/images/family/debian-12
  worker:
    min_workers: 2
    max_workers: 16
    resources: {CPU: 8}
    node_config:
      machineType: n2-highcpu-8
      disks: *disk
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE}

# Run `ray up` from the root of the pgkq checkout.
file_mounts:
  ~/pgkq: .
  ~/.ray/auth_token: ~/.ray/auth_token  # from `ray get-auth-token --generate`
rsync_exclude: [.git, .venv, .env, /runs, /build, node_modules, __pycache__, ".*_cache"]

# Each list is given, since Ray's own would install a nightly build and open the dashboard.
initialization_commands:
  - sudo apt-get update -q && sudo apt-get install -qy python3.11-venv rsync libosmesa6
setup_commands:
  - ~/pgkq/deploy/node.sh setup google-api-python-client==2.204.1  # add your own pip packages to this line
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ~/pgkq/deploy/node.sh head
worker_start_ray_commands:
  - ~/pgkq/deploy/node.sh worker
