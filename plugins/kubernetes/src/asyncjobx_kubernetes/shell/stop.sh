# Ends the command of `exec` that has the process id $1. The runtime gave it a group of its own.
# $2 is the signal to try first.
PATH=/.asyncjobx/bin:$PATH:/usr/bin:/bin
kill -$2 -$1
for _ in 1 2 3 4 5; do
  kill -0 -$1 || exit
  sleep 1
done
kill -KILL -$1
