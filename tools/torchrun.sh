#!/usr/bin/env bash
# Run wdsproc under torchrun. Start the same command on every node; the arguments are wdsproc's own:
#
#   NODES=4 HEAD=node0 tools/torchrun.sh tokenize s3://corpus/audio/ -o s3://corpus/tokens
#
# Run it again, on any number of nodes, to finish whatever is left. See docs/scale.md.
set -euo pipefail

NODES=${NODES:-1}        # a number, or MIN:MAX for nodes that come and go
HEAD=${HEAD:-localhost}  # hosts the rendezvous: choose a node that is not pre-emptible
PORT=${PORT:-29400}      # torchrun's stores have no authentication, so keep the nodes on a private network
RANKS=${RANKS:-auto}     # for each node; auto is one for each GPU, or without GPUs one for each core
RESTARTS=${RESTARTS:-3}  # a restart redoes only the shards that were in progress
JOB=${JOB:-wdsproc}      # tells jobs apart that share a HEAD and PORT

if [ $# -eq 0 ]; then
    echo "usage: [NODES=N HEAD=HOST] $0 tokenize|check|repair ARGUMENTS..." >&2
    exit 2
fi

# Has each round of the rendezvous give out a new address for the ranks' store. Otherwise a node that
# joins or replaces another waits for an address that torchrun gives out only once.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# exec, so that a SIGTERM reaches torchrun. The `--` keeps it from reading wdsproc's flags as its own.
exec torchrun \
    --nnodes "$NODES" --nproc-per-node "$RANKS" --max-restarts "$RESTARTS" \
    --rdzv-backend c10d --rdzv-endpoint "$HEAD:$PORT" --rdzv-id "$JOB" \
    -m wdsproc -- "$@"
