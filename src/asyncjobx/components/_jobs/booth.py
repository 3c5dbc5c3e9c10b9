"""What `utils.booth` runs."""

import argparse

from asyncjobx._torchx.results import FsspecResultTracker


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--x1", type=float, required=True)
    parser.add_argument("--x2", type=float, required=True)
    parser.add_argument("--trial_idx", required=True)
    parser.add_argument("--tracker_base", required=True)
    args = parser.parse_args()
    value = (args.x1 + 2 * args.x2 - 7) ** 2 + (2 * args.x1 + args.x2 - 5) ** 2
    FsspecResultTracker(args.tracker_base).put(args.trial_idx, booth_eval=value)
    print(f"booth_eval={value}")


if __name__ == "__main__":
    main()
