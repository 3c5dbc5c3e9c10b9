"""An Optuna study whose trials are jobs: python optuna_search.py [SCHEDULER [TRIALS [AT_ONCE]]]"""

import sys
from concurrent.futures import FIRST_COMPLETED, wait

import optuna

from asyncjobx.futures import Executor


def train(rate, layers):
    """Stands for your training. It runs in a job, and returns the loss."""
    return (rate - 0.01) ** 2 + (layers - 3) ** 2 / 100


def search(study, objective, scheduler="local", trials=20, at_once=4):
    running = {}
    with Executor(scheduler, limit=at_once) as pool:
        while trials or running:
            while trials and len(running) < at_once:
                trial, trials = study.ask(), trials - 1
                rate = trial.suggest_float("rate", 1e-4, 1, log=True)
                running[pool.submit(objective, rate, trial.suggest_int("layers", 1, 8))] = trial
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                if error := future.exception():
                    print(f"{future.handle} failed: {error!r}", file=sys.stderr)
                    study.tell(running.pop(future), state=optuna.trial.TrialState.FAIL)
                else:
                    study.tell(running.pop(future), future.result())


if __name__ == "__main__":
    study = optuna.create_study(direction="minimize")
    search(study, train, *sys.argv[1:2], *map(int, sys.argv[2:]))
    print(f"best loss {study.best_value:.4g} with {study.best_params}")
