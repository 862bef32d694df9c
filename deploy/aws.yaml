# AWS, on Debian 12. This passes Ray's validation, and has not been run in a cloud.
cluster_name: pgkq
max_workers: 16

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # so that `ray down` leaves nothing to be billed
auth:
  ssh_user: admin

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &image resolve:ssm:/aws/service/debian/release/12/latest/amd64
      BlockDeviceMappings: &disk [{DeviceName: /dev/xvda, Ebs: {VolumeSize: 40}}]
  worker:
    min_workers: 2
    max_workers: 16
    resources: {CPU: 8}
    node_config:
      InstanceType: c7i.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}

# Run `ray up` from the root of the pgkq checkout.
file_mounts:
  ~/pgkq: .
  ~/.ray/auth_token: ~/.ray/auth_token  # from `ray get-auth-token --generate`
rsync_exclude: [.git, .venv, .env, /runs, /build, node_modules, __pycache__, ".*_cache"]

# Each list is given, since Ray's own would install a nightly build and open the dashboard.
initialization_commands:
  - sudo apt-get update -q && sudo apt-get install -qy python3.11-venv rsync libosmesa6
setup_commands:
  - ~/pgkq/deploy/node.sh setup boto3==1.45.11  # add your own pip packages to this line
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ~/pgkq/deploy/node.sh head
worker_start_ray_commands:
  - ~/pgkq/deploy/node.sh worker
