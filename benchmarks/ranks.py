"""What splitting a model over ranks costs on one host: the same cores as threads of one rank, and as ranks.

    python benchmarks/ranks.py [--ray]

Run nothing else meanwhile.
"""

import argparse
import statistics

from speeds import CELLS, slowdown_beside_a_busy_process, speeds

from abreast import LLM
from abreast.options.names import DEFAULT_MODEL
from abreast.system import host


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--ray", action="store_true", help="also measure ranks under Ray, which exchange over gloo")
    args = parser.parse_args()
    threads = host.default_threads() // 2 or 1
    setups = {
        f"1 rank of {2 * threads} threads": {"num_threads": 2 * threads},
        f"2 ranks of {threads}": {"num_threads": threads, "tensor_parallel_size": 2},
        f"4 ranks of {threads}, twice the cores there are": {"num_threads": threads, "tensor_parallel_size": 4},
    }
    if args.ray:
        setups["2 ranks under Ray"] = {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}
    engines = {
        name: LLM(args.model, device="cpu", speculative_config=False, **options) for name, options in setups.items()
    }
    rounds = [[speeds(llm) for llm in engines.values()] for _ in range(1 + args.rounds)][1:]

    print(f"| tokens/s (share of one rank's) | {' | '.join(CELLS)} | largest rank's weights |\n{'|---' * 5}|")
    whole = next(iter(engines.values()))._engine.plan.weights[0]
    for row, (name, llm) in enumerate(engines.items()):
        cells = [
            f"{statistics.median(each[row][cell] for each in rounds):.0f} "
            f"({statistics.median(each[row][cell] / each[0][cell] for each in rounds):.0%})"
            for cell in range(len(CELLS))
        ]
        print(f"| {name} | {' | '.join(cells)} | {max(llm._engine.plan.weights) / whole:.0%} |")
    two = list(engines.values())[1]
    slowdown = statistics.median(slowdown_beside_a_busy_process(two) for _ in range(args.rounds))
    print(f"\nSlowdown of 2 ranks beside one busy process: {slowdown:.2f}")
    for llm in engines.values():
        llm.close()


if __name__ == "__main__":
    main()
