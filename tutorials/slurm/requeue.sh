#!/usr/bin/env bash
# Usage: exec requeue.sh COMMAND... --output FOLDER ...
#
# Runs a training command in a Slurm job. On USR1 it creates FOLDER/stop, which asks the run to save
# and exit, and then queues the job again unless FOLDER/result.json says that the run is finished.
# A file reaches the ranks under every launcher, and cannot kill one that is still starting.
set -uo pipefail

folder='' previous=''
for argument in "$@"; do
  [[ $previous == --output ]] && folder=$argument
  [[ $argument == --output=* ]] && folder=${argument#--output=}
  previous=$argument
done
if [[ -z $folder ]]; then
  echo "error: The job needs a folder to resume from. Pass the script --output FOLDER." >&2
  exit 2
fi
mkdir -p -- "$folder" && rm -f -- "$folder/stop" || exit

time_is_short=false
trap 'time_is_short=true; echo "The time limit is near."; touch -- "$folder/stop"' USR1

# In the background, because bash runs no trap while it waits for a command in the foreground.
"$@" &
launcher=$!
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
status=$?
rm -f -- "$folder/stop"

# A run that failed is not queued again: it would fail again.
if $time_is_short && ((status == 0)) && [[ ! -e $folder/result.json ]]; then
  echo "Queueing job $SLURM_JOB_ID again."
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
