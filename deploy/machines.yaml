# Your own machines. Each needs Python 3.11 with venv, rsync, and sshd on port 22.
cluster_name: pgkq

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: pgkq
  ssh_private_key: ~/.ssh/id_ed25519

# Run `ray up` from the root of the pgkq checkout.
file_mounts:
  ~/pgkq: .
  ~/.ray/auth_token: ~/.ray/auth_token  # from `ray get-auth-token --generate`
rsync_exclude: [.git, .venv, .env, /runs, /build, node_modules, __pycache__, ".*_cache"]

# Each list is given, since Ray's own would install a nightly build and open the dashboard.
initialization_commands: []
setup_commands:
  - ~/pgkq/deploy/node.sh setup  # add your own pip packages to this line
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ~/pgkq/deploy/node.sh head
worker_start_ray_commands:
  - ~/pgkq/deploy/node.sh worker
