"""Generates an sbatch script that starts a Ray cluster on its nodes and runs one launch on it."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_SCRIPT = """\
#!/bin/bash
{directives}
# Submit this with sbatch. If the job is requeued or submitted again, the sweep resumes.
set -euo pipefail
cd {working_directory}
{exports}gfsl=({program})

# A separate token and port isolate this job from others on the same node.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
export RAY_AUTH_TOKEN
port=$((20000 + SLURM_JOB_ID % 10000))

# Each node prints one line once it is running. The head runs no workers.
exec 3< <(exec "${{gfsl[@]}}" cluster up --block --cpus 0 --gpus 0 \\
    --port "$port" --client-port 0 --jobs-port 0)
head=$!
# On SIGTERM, each node removes its directory in /tmp.
trap 'set +e; scancel --quiet --signal=TERM "$SLURM_JOB_ID"; kill "$head"; cat <&3; wait' EXIT
read -r line <&3
address=${{line##* }}
echo "$line"

# --export=ALL passes the token even if the site's default is NONE.
exec 4< <(exec srun --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 --unbuffered \\
    --cpus-per-task="$SLURM_CPUS_PER_TASK" \\
    "${{gfsl[@]}}" cluster up --block --address "$address" \\
    --cpus "$SLURM_CPUS_PER_TASK" --gpus {gpu_count})
for _ in $(seq "$SLURM_JOB_NUM_NODES"); do
    read -r -t 120 line <&4 || break
    echo "$line"
done

"${{gfsl[@]}}" launch {arguments} --address "$address" &
launch=$!
# Slurm sends SIGTERM a minute before the time limit. The launch then stores its finished runs.
trap 'kill "$launch"; wait "$launch"; exit' TERM
wait "$launch"
"""


@dataclass(frozen=True)
class SlurmJobConfig:
    """The allocation that the script requests. The strings must not contain whitespace."""

    node_count: int
    cpus_per_node: int
    gpus_per_node: int
    gibibytes_per_node: int
    time_limit: str
    partition: str | None = None
    account: str | None = None


def create_batch_script(
    job: SlurmJobConfig,
    program: Sequence[str],
    arguments: Sequence[str],
    working_directory: Path,
    environment: Mapping[str, str],
) -> str:
    """Return the script's text.

    Args:
        job: The allocation to request.
        program: The command line that runs `gfsl-sweep`.
        arguments: The arguments of `gfsl-sweep launch`.
        working_directory: The directory that relative paths in `arguments` start from.
        environment: Variables that the script sets, since a site's `SBATCH_EXPORT=NONE` drops
            the submitting shell's.
    """
    options = {
        "job-name": "gfsl-sweep",
        "nodes": job.node_count,
        "ntasks-per-node": 1,
        "cpus-per-task": job.cpus_per_node,
        "gres": job.gpus_per_node and f"gpu:{job.gpus_per_node}",
        "mem": f"{job.gibibytes_per_node}G",
        "time": job.time_limit,
        "partition": job.partition,
        "account": job.account,
        "signal": "B:TERM@60",
        "open-mode": "append",
    }
    directives = [f"{name}={value}" for name, value in options.items() if value]
    return _SCRIPT.format(
        directives="\n".join(f"#SBATCH --{line}" for line in (*directives, "requeue", "no-kill")),
        working_directory=shlex.quote(str(working_directory)),
        exports="".join(
            f"export {name}={shlex.quote(value)}\n" for name, value in environment.items()
        ),
        program=shlex.join(program),
        gpu_count=job.gpus_per_node,
        arguments=shlex.join(arguments),
    )
