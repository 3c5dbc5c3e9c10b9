# Nothing runs: the oldest Python that a host of the `ssh` scheduler may have.
CONDA="python=3.10"

exports() {
  echo "ASYNCJOBX_TEST_OLD_PYTHON=$CACHE/oldpython/bin/python"
}

setup() { :; }
