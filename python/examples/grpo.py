"""GRPO: teaches a model to give sums briefly and rightly, from a check of its own answers.

For each question the model writes a group of answers. Those that beat their group become likelier,
and the others less likely. Each group serves one update, so GRPO's ratio is always 1.
"""

import argparse
import random
import re
from statistics import mean, stdev

import anetrain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS_A_STEP, GROUP, MAX_TOKENS = 4, 8, 12

Sum = tuple[int, int]


def chat(numbers: Sum) -> list[dict[str, str]]:
    system = {"role": "system", "content": "Be brief."}
    return [system, {"role": "user", "content": f"What is {numbers[0]} + {numbers[1]}?"}]


def reward(numbers: Sum, answer: anetrain.Generation) -> float:
    """1 if the answer ends by itself, and its last number is the sum."""
    is_right = re.findall(r"\d+", answer)[-1:] == [str(sum(numbers))]
    return float(is_right and answer.finish == "stop_token")


def advantages(rewards: list[float]) -> list[float]:
    return [(it - mean(rewards)) / (stdev(rewards) + 1e-4) for it in rewards]


def update(
    session: anetrain.Session, sums: list[Sum]
) -> tuple[list[anetrain.Generation], list[float]]:
    """Takes one step, and returns its answers and their rewards."""
    asked = [numbers for numbers in sums for _ in range(GROUP)]
    answers = session.sample([chat(numbers) for numbers in asked], max_tokens=MAX_TOKENS)
    rewards = list(map(reward, asked, answers))
    groups = [rewards[first : first + GROUP] for first in range(0, len(rewards), GROUP)]
    gains = [gain for group in groups for gain in advantages(group)]

    # The loss is the mean over all tokens of -advantage * log-probability. A group whose rewards
    # are all alike has no gradient, so it needs no pass.
    tokens = sum(len(answer.token_ids) for answer in answers)
    useful = [index for index, gain in enumerate(gains) if gain]
    if useful:
        session.accumulate([answers[it] for it in useful], [gains[it] / tokens for it in useful])
        session.step()
    return answers, rewards


def greedy_reward(session: anetrain.Session, sums: list[Sum]) -> float:
    answers = session.sample([chat(it) for it in sums], max_tokens=MAX_TOKENS, temperature=0)
    return mean(map(reward, sums, answers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", default="adder")
    args = parser.parse_args()

    dice = random.Random(0)
    sums = dice.sample([(a, b) for a in range(1, 16) for b in range(1, 16)], 15 * 15)
    held_out, training = sums[:48], sums[48:]
    session = anetrain.Model(MODEL).session(lora_rank=8, lr=5e-4, batch=1, device=args.device)

    print(f"held-out reward before: {greedy_reward(session, held_out):.2f}")
    for step in range(1, args.steps + 1):
        _, rewards = update(session, dice.sample(training, QUESTIONS_A_STEP))
        print(f"step {step}: reward {mean(rewards):.2f}", flush=True)
    print(f"held-out reward after: {greedy_reward(session, held_out):.2f}")
    session.save(args.out)


if __name__ == "__main__":
    main()
