# Ends a command of `exec`. $1 is the signal to try first. $2 is the process group that the runtime
# made, and $3 the one that the command makes for itself if it is an interactive shell.
PATH=/.asyncjobx/bin:$PATH:/usr/bin:/bin
kill -$1 -$3
kill -$1 -$2
for _ in 1 2 3 4 5; do
  kill -0 -$2 || kill -0 -$3 || exit
  sleep 1
done
kill -KILL -$3
kill -KILL -$2
